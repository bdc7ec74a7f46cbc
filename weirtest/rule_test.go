package weirtest_test

import (
	"net/http"
	"strconv"
	"testing"
	"testing/synctest"
	"time"

	"pgregory.net/rapid"

	"github.com/weir/weir/weirtest"
)

const ms = time.Millisecond

func newAPI(t testing.TB, cfg weirtest.Config) *weirtest.API {
	t.Helper()
	api, err := weirtest.New(cfg)
	if err != nil {
		t.Fatal(err)
	}
	return api
}

func withRules(t testing.TB, rules ...weirtest.Rule) *weirtest.API {
	t.Helper()
	return newAPI(t, weirtest.Config{Rules: rules})
}

// get makes one call and returns the status and headers of the reply.
func get(t testing.TB, api *weirtest.API) (int, http.Header) {
	t.Helper()
	resp, err := api.RoundTrip(request(t.Context(), nil))
	if err != nil {
		t.Fatal(err)
	}
	_ = resp.Body.Close()
	return resp.StatusCode, resp.Header
}

// exhaust calls until it is refused. It returns how many calls passed first,
// and the refusal's headers.
func exhaust(t testing.TB, api *weirtest.API) (int, http.Header) {
	t.Helper()
	for n := range 1000 {
		if status, header := get(t, api); status == http.StatusTooManyRequests {
			return n, header
		}
	}
	t.Fatal("no call was refused")
	return 0, nil
}

func TestTimelines(t *testing.T) {
	const s = time.Second
	type step struct {
		at       time.Duration // since midnight, when a bubble starts
		setLimit int64         // if not zero, set first
		passes   int
	}
	for name, tc := range map[string]struct {
		rules []weirtest.Rule
		steps []step
	}{
		"fixed window": {
			[]weirtest.Rule{{Limit: 3}},
			[]step{{900 * ms, 0, 3}, {s - 1, 0, 0}, {s, 0, 3}, {9 * s, 0, 3}, {9 * s, 5, 2}, {9 * s, 1, 0}, {10 * s, 0, 1}},
		},
		"fixed window with a phase": {
			[]weirtest.Rule{{Limit: 3, Window: 10 * s, Phase: 4 * s}},
			[]step{{0, 0, 3}, {4*s - 1, 0, 0}, {4 * s, 0, 3}, {10 * s, 0, 0}, {14 * s, 0, 3}},
		},
		"sliding log": {
			[]weirtest.Rule{{Limit: 3, Algorithm: weirtest.SlidingLog}},
			[]step{{500 * ms, 0, 3}, {900 * ms, 5, 2}, {1500*ms - 1, 0, 0}, {1500 * ms, 0, 3}, {1900 * ms, 0, 2}},
		},
		"sliding counter": {
			[]weirtest.Rule{{Limit: 10, Algorithm: weirtest.SlidingCounter}},
			[]step{{0, 0, 10}, {s, 0, 0}, {1100*ms - 1, 0, 0}, {1100 * ms, 0, 1}, {1500 * ms, 0, 4}, {2 * s, 0, 5}, {4 * s, 0, 10}},
		},
		"token bucket": {
			[]weirtest.Rule{{Limit: 10, Burst: 4, Algorithm: weirtest.TokenBucket}},
			[]step{{0, 0, 4}, {100*ms - 1, 0, 0}, {250 * ms, 0, 2}, {300 * ms, 0, 1}, {9 * s, 0, 4}, {9100 * ms, 20, 1}, {9200 * ms, 0, 2}},
		},
		"token bucket as large as its limit": {
			[]weirtest.Rule{{Limit: 3, Algorithm: weirtest.TokenBucket}},
			[]step{{0, 0, 3}, {s / 3, 0, 0}, {s/3 + 1, 0, 1}, {s, 0, 2}, {5 * s, 2, 2}, {5 * s, 8, 0}, {9 * s, 0, 8}},
		},
		"leaky bucket": {
			[]weirtest.Rule{{Limit: 10, Algorithm: weirtest.LeakyBucket}},
			[]step{{0, 0, 1}, {100*ms - 1, 0, 0}, {150 * ms, 0, 1}, {200 * ms, 0, 0}, {250 * ms, 0, 1}, {9 * s, 0, 1}},
		},
		"leaky bucket with a burst": {
			[]weirtest.Rule{{Limit: 100, Burst: 5, Algorithm: weirtest.LeakyBucket}},
			[]step{{0, 0, 6}, {20 * ms, 0, 2}, {s, 0, 6}},
		},
		"a refusal by one rule spends no other": {
			[]weirtest.Rule{{Limit: 5, Window: time.Hour}, {Limit: 2}},
			[]step{{0, 0, 2}, {0, 0, 0}, {s, 0, 2}, {2 * s, 0, 1}, {3 * s, 0, 0}, {time.Hour, 0, 2}},
		},
	} {
		t.Run(name, func(t *testing.T) {
			synctest.Test(t, func(t *testing.T) {
				api, start := withRules(t, tc.rules...), time.Now()
				for _, step := range tc.steps {
					time.Sleep(step.at - time.Since(start))
					if step.setLimit != 0 {
						if err := api.SetLimit(0, step.setLimit); err != nil {
							t.Fatal(err)
						}
					}
					if got, _ := exhaust(t, api); got != step.passes {
						t.Errorf("at %v, %d calls passed, want %d", step.at, got, step.passes)
					}
				}
			})
		})
	}
}

// Whatever came before, Retry-After is the first whole second at which a call
// passes, and Remaining is the number of calls that do.
func TestHeadersTellTheTruth(t *testing.T) {
	type step struct {
		pause       time.Duration
		limit, take int64
	}
	steps := rapid.SliceOfN(rapid.Custom(func(t *rapid.T) step {
		return step{
			pause: time.Duration(rapid.Int64Range(0, 90_000).Draw(t, "pause")) * ms,
			limit: rapid.Int64Range(1, 20).Draw(t, "limit"),
			take:  rapid.Int64Range(0, 5).Draw(t, "take"),
		}
	}), 8, 8)
	for algorithm := weirtest.FixedWindow; algorithm <= weirtest.LeakyBucket; algorithm++ {
		for seed := range 40 {
			synctest.Test(t, func(t *testing.T) {
				api := withRules(t, weirtest.Rule{Limit: 7, Window: time.Minute, Algorithm: algorithm, Dialect: weirtest.XRateLimitDelta})
				for _, step := range steps.Example(seed) {
					api.Take(step.take)
					time.Sleep(step.pause)
					api.Take(step.take)
					if err := api.SetLimit(0, step.limit); err != nil {
						t.Fatal(err)
					}
					_, first := get(t, api)
					passed, refusal := exhaust(t, api)
					if said := first.Get("X-RateLimit-Remaining"); said != strconv.Itoa(passed) {
						t.Fatalf("algorithm %d, seed %d: %s remained, but %d passed", algorithm, seed, said, passed)
					}
					wait, err := time.ParseDuration(refusal.Get("Retry-After") + "s")
					if err != nil {
						t.Fatal(err)
					}
					time.Sleep(wait - time.Second)
					early := api.Take(1)
					time.Sleep(time.Second)
					if onTime := api.Take(1); early != 0 || onTime != 1 {
						t.Fatalf("algorithm %d, seed %d: told to wait %v; took %d a second early and %d on time", algorithm, seed, wait, early, onTime)
					}
				}
			})
		}
	}
}

func TestLargestRulesDoNotOverflow(t *testing.T) {
	const most, year = 1_000_000_000_000, 366 * 24 * time.Hour
	for _, algorithm := range []weirtest.Algorithm{weirtest.SlidingCounter, weirtest.TokenBucket} {
		synctest.Test(t, func(t *testing.T) {
			api := withRules(t, weirtest.Rule{Limit: most, Window: year, Algorithm: algorithm})
			api.Take(most)
			time.Sleep(2 * year)
			if got := api.Take(most + 1); got != most {
				t.Errorf("algorithm %d: took %d after a rest, want %d", algorithm, got, int64(most))
			}
			time.Sleep(year / 2)
			if got := api.Take(most); got < 0 || got > most/2 {
				t.Errorf("algorithm %d: took %d after half a window, want at most half", algorithm, got)
			}
		})
	}
}
