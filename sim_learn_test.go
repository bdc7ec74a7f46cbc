package weir_test

import (
	"context"
	"math/rand/v2"
	"net/http"
	"strconv"
	"sync"
	"sync/atomic"
	"testing"
	"testing/synctest"
	"time"

	"github.com/weir/weir"
	"github.com/weir/weir/quota"
	"github.com/weir/weir/weirtest"
)

func TestShortJobUnderALargeBudgetRunsAtWireSpeed(t *testing.T) {
	for _, spent := range []int64{0, 3000} {
		simFleets(t, strconv.FormatInt(spent, 10)+" spent", func(t *testing.T, cfg weir.Config, _ int) {
			job := func(wrap func(http.RoundTripper) http.RoundTripper) time.Duration {
				api := simAPI(t, weirtest.Rule{Limit: 5000, Window: time.Hour, Dialect: weirtest.XRateLimitEpoch})
				api.Take(spent)
				transport, start := wrap(api), time.Now()
				for range 300 {
					if status := simGet(t.Context(), transport, "/"); status != http.StatusOK {
						t.Fatalf("status %d", status)
					}
				}
				return time.Since(start)
			}
			plain := job(func(api http.RoundTripper) http.RoundTripper { return api })
			paced := job(func(api http.RoundTripper) http.RoundTripper {
				cfg.Base = api
				return simTransport(t, cfg)
			})
			if paced > plain*11/10 {
				t.Errorf("300 calls took %v, and %v with a plain client", paced, plain)
			}
		})
	}
}

func TestSlowCallsDoNotStallTheStart(t *testing.T) {
	simFleets(t, "500 calls", func(t *testing.T, cfg weir.Config, _ int) {
		server := &simServer{latency: 30 * time.Second}
		cfg.Base = server
		transport := simTransport(t, cfg)
		var callers sync.WaitGroup
		for range 500 {
			callers.Go(func() { simGet(t.Context(), transport, "/") })
		}
		time.Sleep(2 * time.Second)
		if n := server.calls.Load(); n != 500 {
			t.Errorf("%d calls are on the wire after 2 s", n)
		}
		callers.Wait()
	})
}

func TestStrayRefusalsLeaveNoLastingSlowdown(t *testing.T) {
	for name, gap := range map[string]time.Duration{"a call a minute": time.Minute, "a call a second": time.Second, "idle between": 3 * time.Hour} {
		simFleets(t, name, func(t *testing.T, cfg weir.Config, _ int) {
			var stray atomic.Bool
			server := &simServer{latency: 40 * time.Millisecond, answer: func(*http.Request, http.Header) int {
				return simRefuseIf(stray.Swap(false))
			}}
			cfg.Base = server
			transport := simTransport(t, cfg)
			for _, spell := range []time.Duration{3 * time.Hour, 15 * time.Minute} {
				stray.Store(true)
				for end := time.Now().Add(spell); time.Now().Before(end); time.Sleep(gap) {
					if status := simGet(t.Context(), transport, "/"); status != http.StatusOK {
						t.Fatalf("status %d", status)
					}
				}
			}
			load := simLoad(t, 64, "/", transport)
			if n := load.during(3 * time.Second); n < 3200 {
				t.Errorf("64 callers made %d calls in 3 s; the wire allows 4800", n)
			}
		})
	}
}

func TestBusyCallersShakeOffAStrayRefusal(t *testing.T) {
	simFleets(t, "8 callers", func(t *testing.T, cfg weir.Config, _ int) {
		var stray atomic.Bool
		cfg.Base = &simServer{latency: 200 * time.Millisecond, answer: func(*http.Request, http.Header) int {
			return simRefuseIf(stray.Swap(false))
		}}
		load := simLoad(t, 8, "/", simTransport(t, cfg))
		before := load.during(time.Minute)
		for _, quiet := range []time.Duration{time.Minute, 5 * time.Minute, 12 * time.Minute} {
			stray.Store(true)
			time.Sleep(30 * time.Second)
			if after := load.during(time.Minute); after < before*95/100 {
				t.Errorf("%d calls a minute after a stray refusal, %d before", after, before)
			}
			time.Sleep(quiet)
		}
	})
}

// Some servers shed a share of their load whatever the rate, so slowing down
// gains nothing.
func TestRandomRefusalsDoNotSpiralDown(t *testing.T) {
	for _, oneIn := range []int{20, 50, 200} {
		simFleets(t, "one in "+strconv.Itoa(oneIn), func(t *testing.T, cfg weir.Config, replicas int) {
			dice := rand.New(rand.NewPCG(1, 2))
			cfg.Base = &simServer{latency: 10 * time.Millisecond, answer: func(*http.Request, http.Header) int {
				return simRefuseIf(dice.IntN(oneIn) == 0)
			}}
			cfg.Limits = []quota.Limit{quota.PerSecond(40)}
			load := simLoad(t, 16, "/", simReplicas(t, cfg, replicas)...)
			time.Sleep(3 * time.Minute)
			if n := load.during(4 * time.Minute); n < 40*240*2/5 {
				t.Errorf("%d calls in 4 minutes, under 40%% of the limit", n)
			}
		})
	}
}

// Holding the pace up against stray refusals must not run into the real limit.
func TestRandomRefusalsDoNotHideALimit(t *testing.T) {
	simFleets(t, "one in 100", func(t *testing.T, cfg weir.Config, replicas int) {
		api := simAPI(t, weirtest.Rule{Limit: 40, Window: time.Second, Algorithm: weirtest.TokenBucket})
		dice := rand.New(rand.NewPCG(1, 2))
		var overLimit atomic.Int64
		cfg.Base = &simServer{latency: 40 * time.Millisecond, answer: func(*http.Request, http.Header) int {
			if api.Take(1) == 0 {
				overLimit.Add(1)
				return http.StatusTooManyRequests
			}
			return simRefuseIf(dice.IntN(100) == 0)
		}}
		n := simLoad(t, 16, "/", simReplicas(t, cfg, replicas)...).during(5 * time.Minute)
		if over := overLimit.Load(); n < 40*300/2 || over > n/40 {
			t.Errorf("%d calls in 5 minutes and %d requests over the limit; want half of the limit, and 1 in 40 at most", n, over)
		}
	})
}

// A stray refusal falls anywhere in a window, and must not pass for its start.
func TestRandomRefusalsDoNotShrinkAWindow(t *testing.T) {
	simFleets(t, "one in 50", func(t *testing.T, cfg weir.Config, replicas int) {
		const perMinute, minutes = 300, 20
		dice, start, used := rand.New(rand.NewPCG(1, 2)), time.Now(), map[time.Duration]int{}
		cfg.Base = &simServer{latency: 40 * time.Millisecond, answer: func(_ *http.Request, reply http.Header) int {
			now := time.Since(start)
			if used[now/time.Minute]++; used[now/time.Minute] > perMinute {
				reply.Set("Retry-After", strconv.Itoa(60-int(now.Seconds())%60))
				return http.StatusTooManyRequests
			}
			return simRefuseIf(dice.IntN(50) == 0)
		}}
		n := simLoad(t, 16, "/", simReplicas(t, cfg, replicas)...).during(minutes * time.Minute)
		if n < perMinute*minutes*2/3 {
			t.Errorf("%d calls in %d minutes, under two thirds of the limit", n, minutes)
		}
	})
}

func TestBurstOfRefusalsCutsThePaceOnce(t *testing.T) {
	simFleets(t, "50 at once", func(t *testing.T, cfg weir.Config, replicas int) {
		var refusals, cuts atomic.Int64
		cfg.Base = &simServer{latency: 600 * time.Millisecond, answer: func(*http.Request, http.Header) int {
			return simRefuseIf(refusals.Add(-1) >= 0)
		}}
		cfg.Limits = []quota.Limit{quota.PerSecond(100)}
		cfg.OnEvent = func(_ context.Context, e weir.Event) {
			if e.Kind == weir.EventPace {
				cuts.Add(1)
			}
		}
		load := simLoad(t, 128, "/", simReplicas(t, cfg, replicas)...)
		time.Sleep(5 * time.Second)
		refusals.Store(50)
		time.Sleep(5 * time.Second)
		if n := load.during(time.Second); n < 90 {
			t.Errorf("%d calls a second, 5 s after the refusals", n)
		}
		if n := cuts.Load(); n != int64(replicas) {
			t.Errorf("%d replicas changed pace %d times", replicas, n)
		}
	})
}

func TestLearnedPaceStaysUnderAConfiguredLimit(t *testing.T) {
	simFleets(t, "told twice the truth", func(t *testing.T, cfg weir.Config, replicas int) {
		api := simAPI(t, weirtest.Rule{Limit: 20, Burst: 5, Algorithm: weirtest.TokenBucket})
		cfg.Base, cfg.Limits = api, []quota.Limit{quota.PerSecond(40)}
		load := simLoad(t, 32, "/", simReplicas(t, cfg, replicas)...)
		if n, refused := load.during(2*time.Minute), api.Tally().Refused; n < 2400*95/100 || refused > 2400/50 {
			t.Errorf("%d of 2400 used, %d refused", n, refused)
		}
		if err := api.SetLimit(0, 1000); err != nil {
			t.Fatal(err)
		}
		time.Sleep(2 * time.Minute)
		if n := load.during(time.Minute); n < 2400*98/100 || n > 2400 {
			t.Errorf("%d calls a minute under a limit of 2400", n)
		}
	})
}

func TestNoProbingStopsProvokingRefusals(t *testing.T) {
	simFleets(t, "30 a second", func(t *testing.T, cfg weir.Config, replicas int) {
		api := simAPI(t, weirtest.Rule{Limit: 30, Burst: 10, Algorithm: weirtest.TokenBucket})
		cfg.Base, cfg.Learning.NoProbing = api, true
		load := simLoad(t, 32, "/", simReplicas(t, cfg, replicas)...)
		time.Sleep(time.Minute)
		settled := api.Tally().Refused
		n := load.during(12 * time.Minute)
		if more := api.Tally().Refused - settled; more > 2 || n < 30*720*70/100 {
			t.Errorf("after the first minute: %d refusals, and %d of %d used", more, n, 30*720)
		}
	})
}

func TestLearningOffStillObeysAStatedWait(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		api := simAPI(t, weirtest.Rule{Limit: 100, Window: 10 * time.Second, Dialect: weirtest.XRateLimitEpoch})
		transport := simTransport(t, weir.Config{Base: api, Learning: weir.Learning{Disabled: true}})
		load := simLoad(t, 4, "/", transport)
		if n := load.during(2 * time.Second); n != 100 {
			t.Errorf("%d calls in 2 s; want the whole budget, unspread", n)
		}
		time.Sleep(7 * time.Second)
		if n := api.Tally().Refused; n < 1 || n > 4 {
			t.Errorf("%d refusals for 4 callers", n)
		}
	})
}
