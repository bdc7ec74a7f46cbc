package weir_test

import (
	"context"
	"flag"
	"fmt"
	"math"
	"math/rand/v2"
	"net/http"
	"sync"
	"sync/atomic"
	"testing"
	"testing/synctest"
	"time"

	"github.com/weir/weir"
	"github.com/weir/weir/internal/storetest"
	"github.com/weir/weir/weirtest"
)

var learnSeeds = flag.Int("learn.seeds", 0, "run every server of TestFindsTheLimit at this many seeds, over the full range of limits")

// A mystery is a server whose limit the client is not told.
type mystery struct {
	rules  []weirtest.Rule
	offset time.Duration // of the server's clock
	length time.Duration
	first  time.Duration // what is left of a fixed window at the start
	nearby bool          // it answers within a millisecond, rather than in 20 to 60
	// capacity is how many calls the server would take from us in that time.
	capacity float64
	// meddle runs beside the callers until ctx ends.
	meddle func(ctx context.Context, api *weirtest.API)
}

// dice draws a mystery's parameters.
type dice struct {
	*rand.Rand
	topRate float64
}

// between draws evenly on a log scale, so that slow servers, the harder ones,
// get their share.
func (d dice) between(lo, hi float64) float64 { return lo * math.Pow(hi/lo, d.Float64()) }

func (d dice) rate(lo float64) float64 { return math.Round(d.between(lo, max(d.topRate, lo+5))) }

func (d dice) seconds(lo, hi float64) time.Duration {
	return time.Duration(math.Round(d.between(lo, hi))) * time.Second
}

// windowed returns a server that allows rate calls a second, on average, over
// at least the given time and three whole windows.
func (d dice) windowed(a weirtest.Algorithm, dialect weirtest.Dialect, rate float64, window, least time.Duration) mystery {
	limit := math.Round(rate * window.Seconds())
	windows := max(3, (least+window-1)/window)
	rule := weirtest.Rule{Limit: int64(limit), Window: window, Algorithm: a, Dialect: dialect}
	m := mystery{length: windows * window, capacity: limit * float64(windows)}
	if a == weirtest.FixedWindow || a == weirtest.SlidingCounter {
		rule.Phase = time.Duration(d.Int64N(int64(window)))
	}
	if a == weirtest.FixedWindow {
		// The window that the run starts in counts whole, and the last pro rata.
		m.first = window - (simEpoch-rule.Phase)%window
		m.capacity += limit * float64(window-m.first) / float64(window)
	}
	m.rules = []weirtest.Rule{rule}
	return m
}

// reachable leaves out of the capacity what the wire, or a second limit, lets
// no client send in what is left of the first window.
func (m mystery) reachable() float64 {
	if m.first == 0 {
		return m.capacity
	}
	speed := wireSpeed
	if len(m.rules) > 1 {
		speed = float64(m.rules[1].Limit)
	}
	return m.capacity - max(float64(m.rules[0].Limit)-speed*m.first.Seconds(), 0)
}

// bucket returns a bare token bucket whose burst is from a fifth of a second's
// worth to two seconds' worth, and at least 2.
func (d dice) bucket(rate float64, length time.Duration) mystery {
	burst := max(2, math.Round(rate*d.between(0.2, 2)))
	rule := weirtest.Rule{Limit: int64(rate * 60), Window: time.Minute, Burst: int64(burst), Algorithm: weirtest.TokenBucket}
	return mystery{rules: []weirtest.Rule{rule}, length: length, capacity: burst + float64(rule.Limit)*length.Minutes()}
}

// scaled changes a bucket's rate halfway through.
func (m mystery) scaled(by float64) mystery {
	limit := m.rules[0].Limit
	m.capacity += (by - 1) * float64(limit) * m.length.Minutes() / 2
	m.meddle = func(_ context.Context, api *weirtest.API) {
		time.Sleep(m.length / 2)
		if err := api.SetLimit(0, int64(by*float64(limit))); err != nil {
			panic(err)
		}
	}
	return m
}

const (
	simLength = 10 * time.Minute
	wireSpeed = 64 / 0.04               // calls a second
	simEpoch  = 946684800 * time.Second // where virtual time starts
)

var mysteries = []struct {
	name          string
	used, refused float64 // the least and the most, in percent
	draw          func(d dice) mystery
}{
	{"fixed window, epoch reset", 98, 0.1, func(d dice) mystery {
		return d.windowed(weirtest.FixedWindow, weirtest.XRateLimitEpoch, d.rate(5), d.seconds(10, 200), simLength)
	}},
	{"fixed window, clock off", 98, 0.1, func(d dice) mystery {
		m := d.windowed(weirtest.FixedWindow, weirtest.XRateLimitEpoch, d.rate(5), d.seconds(10, 200), simLength)
		m.offset = time.Duration((d.Float64() - 0.5) * float64(20*time.Minute))
		m.rules[0].Phase = (m.rules[0].Phase + m.offset + 1000*m.rules[0].Window) % m.rules[0].Window
		return m
	}},
	{"fixed window of an hour", 98, 0.1, func(d dice) mystery {
		return d.windowed(weirtest.FixedWindow, weirtest.XRateLimitEpoch, d.between(2000, 10000)/3600, time.Hour, 0)
	}},
	{"token bucket, time until full", 97, 0.1, func(d dice) mystery {
		m := d.windowed(weirtest.TokenBucket, weirtest.OpenAI, d.rate(5), d.seconds(1, 60), simLength)
		m.capacity += float64(m.rules[0].Limit)
		return m
	}},
	{"sliding log, IETF fields", 97, 0.1, func(d dice) mystery {
		return d.windowed(weirtest.SlidingLog, weirtest.IETF, d.rate(5), d.seconds(10, 60), simLength)
	}},
	{"sliding log, time until full", 93, 1, func(d dice) mystery {
		return d.windowed(weirtest.SlidingLog, weirtest.OpenAI, d.rate(5), d.seconds(10, 60), simLength)
	}},
	{"sliding counter, IETF fields", 97, 0.1, func(d dice) mystery {
		return d.windowed(weirtest.SlidingCounter, weirtest.IETF, d.rate(5), d.seconds(10, 60), simLength)
	}},
	{"fixed window, a stranger takes a quarter", 98, 0.5, func(d dice) mystery {
		rate := d.rate(5)
		m := d.windowed(weirtest.FixedWindow, weirtest.XRateLimitEpoch, rate, d.seconds(10, 60), simLength)
		m.capacity *= 0.75
		m.meddle = func(ctx context.Context, api *weirtest.API) {
			for ctx.Err() == nil {
				api.Take(1)
				time.Sleep(time.Duration(4 / rate * float64(time.Second)))
			}
		}
		return m
	}},
	{"token bucket, bare", 95, 1, func(d dice) mystery { return d.bucket(d.rate(20), simLength) }},
	{"token bucket, bare, halving", 95, 1, func(d dice) mystery { return d.bucket(d.rate(20), simLength).scaled(0.5) }},
	{"token bucket, bare, doubling", 95, 1, func(d dice) mystery { return d.bucket(d.rate(20), simLength).scaled(2) }},
	{"token bucket, bare, slow", 93, 1, func(d dice) mystery {
		m := d.bucket(d.between(1, 2), time.Hour)
		m.rules[0].Burst = int64(d.between(2, 20))
		return m
	}},
	// Jitter alone puts about 5% of this one out of reach.
	{"token bucket of one, bare, slow", 85, 1.5, func(d dice) mystery {
		m := d.bucket(d.between(1, 2), time.Hour)
		m.rules[0].Burst = 1
		return m
	}},
	{"fixed window of a second, bare", 90, 1, func(d dice) mystery {
		return d.windowed(weirtest.FixedWindow, weirtest.Bare, d.rate(5), time.Second, simLength)
	}},
	// Neither the limit nor the window shows, except in long runs of refusals.
	{"fixed window of 10 to 60 s, bare", 75, 3, func(d dice) mystery {
		return d.windowed(weirtest.FixedWindow, weirtest.Bare, d.rate(5), d.seconds(10, 60), 30*time.Minute)
	}},
	// Each refusal costs a whole second.
	{"fixed window of a second, Retry-After", 88, 1, func(d dice) mystery {
		return d.windowed(weirtest.FixedWindow, weirtest.RetryAfter, d.rate(5), time.Second, simLength)
	}},
	{"fixed window, Retry-After", 93, 1, func(d dice) mystery {
		return d.windowed(weirtest.FixedWindow, weirtest.RetryAfter, d.rate(5), d.seconds(30, 60), 30*time.Minute)
	}},
	{"hidden limit behind an hourly one", 93, 1, func(d dice) mystery {
		m := d.windowed(weirtest.FixedWindow, weirtest.XRateLimitEpoch, d.between(2000, 10000)/3600, time.Hour, 0)
		hidden := weirtest.Rule{Limit: int64(d.between(5, 200)), Algorithm: weirtest.TokenBucket}
		if d.IntN(2) == 0 {
			hidden.Algorithm = weirtest.FixedWindow
		}
		m.rules = append(m.rules, hidden)
		return m
	}},
}

// A score is a run's result, in percent.
type score struct{ used, refused, failed float64 }

// solve runs 64 busy callers, spread over the replicas, from a cold start.
func (m mystery) solve(t *testing.T, cfg weir.Config, replicas int, seed uint64) (s score) {
	t.Helper()
	synctest.Test(t, func(t *testing.T) {
		latency := 20 * time.Millisecond
		if m.nearby {
			latency = 300 * time.Microsecond
		}
		api, err := weirtest.New(weirtest.Config{
			Rules: m.rules, ClockOffset: m.offset, Seed: seed, LogSize: -1, MinLatency: latency, MaxLatency: 3 * latency,
		})
		if err != nil {
			t.Fatal(err)
		}
		if cfg.Base = api; replicas > 1 {
			cfg.Store = &storetest.Shared{Latency: 250 * time.Microsecond}
		}
		ctx, stop := context.WithCancel(t.Context())
		var callers sync.WaitGroup
		var calls, failed atomic.Int64
		for range replicas {
			transport := simTransport(t, cfg)
			for range 64 / replicas {
				callers.Go(func() {
					req, _ := http.NewRequestWithContext(ctx, http.MethodGet, "http://api.test/", nil)
					for ctx.Err() == nil {
						calls.Add(1)
						if simStatus(transport, req) != http.StatusOK && ctx.Err() == nil {
							failed.Add(1)
							time.Sleep(time.Second)
						}
					}
				})
			}
		}
		if m.meddle != nil {
			callers.Go(func() { m.meddle(ctx, api) })
		}
		time.Sleep(m.length)
		tally := api.Tally()
		stop()
		callers.Wait()
		s = score{
			used:    100 * float64(tally.Accepted) / m.reachable(),
			refused: 100 * float64(tally.Refused) / float64(tally.Accepted+tally.Refused),
			failed:  100 * float64(failed.Load()) / float64(calls.Load()),
		}
	})
	return s
}

// By default each server runs once, at a low rate, which is both the harder
// case and the quicker to simulate.
func TestFindsTheLimit(t *testing.T) {
	seeds, topRate := 1, 10.0
	if *learnSeeds > 0 {
		seeds, topRate = *learnSeeds, 200
	}
	for i, row := range mysteries {
		for _, replicas := range []int{1, 8} {
			t.Run(fmt.Sprintf("%s/%d", row.name, replicas), func(t *testing.T) {
				t.Parallel()
				allowed := row.refused * float64(min(replicas, 2))
				worst := score{used: math.Inf(1)}
				for seed := range uint64(seeds) {
					m := row.draw(dice{rand.New(rand.NewPCG(seed, uint64(i))), topRate})
					s := m.solve(t, weir.Config{}, replicas, seed)
					if s.used < row.used || s.refused > allowed || s.failed > 0.01 {
						t.Errorf("seed %d, %+v: %.2f%% used, %.3f%% refused, %.3f%% failed; want %v, %v and 0.01",
							seed, m.rules, s.used, s.refused, s.failed, row.used, allowed)
					}
					worst = score{min(worst.used, s.used), max(worst.refused, s.refused), max(worst.failed, s.failed)}
				}
				t.Logf("worst of %d: %.1f%% used, %.3f%% refused, %.3f%% failed", seeds, worst.used, worst.refused, worst.failed)
			})
		}
	}
}

// A bucket like nginx's saves so little up that the first measures are only the
// client's own pace.
func TestFindsTheLimitOfASmallBucketQuickly(t *testing.T) {
	const burst, seconds = 6, 30
	for _, rate := range []int64{50, 75, 100, 130} {
		m := mystery{
			rules:  []weirtest.Rule{{Limit: rate, Window: time.Second, Burst: burst, Algorithm: weirtest.TokenBucket}},
			nearby: true, length: seconds * time.Second, capacity: float64(burst + rate*seconds),
		}
		if s := m.solve(t, weir.Config{}, 1, uint64(rate)); s.used < 93 || s.refused > 1 || s.failed > 0 {
			t.Errorf("%d a second: %+v; want 93%% used, 1%% refused and none failed", rate, s)
		}
	}
}
