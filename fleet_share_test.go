package weir_test

import (
	"fmt"
	"net/http"
	"slices"
	"sync"
	"sync/atomic"
	"testing"
	"time"

	"github.com/weir/weir"
	"github.com/weir/weir/internal/storetest"
	"github.com/weir/weir/weirtest"
)

func TestFleetSharesALimitEvenlyAndCheaply(t *testing.T) {
	stated := []weirtest.Rule{{Limit: 1e6, Window: time.Minute, Dialect: weirtest.XRateLimitEpoch}}
	for _, tc := range []struct {
		replicas, callers, rate int
		length                  time.Duration
		rules                   []weirtest.Rule
		exchanges               float64 // the most for each call
	}{
		{8, 32, 200, 15 * time.Second, nil, 0.5},
		{8, 32, 200, 15 * time.Second, stated, 1},
		{5, 40, 330, 8 * time.Second, nil, 0.5},
		{11, 32, 200, 20 * time.Second, nil, 0.6},
		{8, 32, 10_000, 2 * time.Second, nil, 0.05},
	} {
		t.Run(fmt.Sprintf("%dx%d at %d with %d budgets", tc.replicas, tc.callers, tc.rate, len(tc.rules)), func(t *testing.T) {
			paceShared(t, func(r *paceRig) {
				r.api(weirtest.Config{Rules: tc.rules, MinLatency: time.Millisecond, MaxLatency: 3 * time.Millisecond})
				var mu sync.Mutex
				var waits []time.Duration
				for _, tr := range r.fleet(tc.replicas, weir.Config{}, fmt.Sprint(tc.rate, "/s")) {
					for range tc.callers {
						r.callers.Go(func() {
							for r.ctx.Err() == nil {
								if took, err := r.call(r.ctx, tr, "/"); err == nil {
									mu.Lock()
									waits = append(waits, took)
									mu.Unlock()
								}
							}
						})
					}
				}
				time.Sleep(tc.length)
				r.stop()

				log, allowed := r.log(), float64(tc.rate)*tc.length.Seconds()
				r.between("sent", len(log), 0.98*allowed, allowed)
				r.between("most in a second", log.peak(time.Second), 0, 1.02*float64(tc.rate))
				r.between("exchanges", r.exchanges(), 1, tc.exchanges*float64(len(log)))
				shares := make([]int, tc.replicas)
				for _, s := range log {
					shares[s.replica]++
				}
				r.between("largest share", slices.Max(shares), 0, 1.1*float64(slices.Min(shares)))
				slices.Sort(waits)
				r.between("p99 wait as a percentage of the median", int(100*waits[len(waits)*99/100]/waits[len(waits)/2]), 100, 120)
			})
		})
	}
}

func TestFleetDrawsWholeBatchesWhileRepliesTakeAPartOfEachTurn(t *testing.T) {
	paceShared(t, func(r *paceRig) {
		r.api(weirtest.Config{MinLatency: 5 * time.Millisecond, MaxLatency: 10 * time.Millisecond})
		for _, tr := range r.fleet(8, weir.Config{}, "10000/s") {
			r.busy(r.ctx, tr, "/", 32)
		}
		time.Sleep(time.Second)
		r.between("sent", len(r.log()), 9800, 10_000)
		r.between("exchanges", r.exchanges(), 1, 500)
	})
}

func TestFleetGivesARouteItsLimitUnderABusyKey(t *testing.T) {
	for _, tc := range []struct{ replicas, key, route int }{{1, 100, 5}, {8, 100, 5}, {3, 200, 50}, {8, 200, 20}, {3, 20, 2}} {
		t.Run(fmt.Sprint(tc), func(t *testing.T) {
			paceShared(t, func(r *paceRig) {
				cfg := weir.Config{MaxWait: -1, Routes: []weir.Route{{Pattern: "/search", Limits: r.limits(fmt.Sprint(tc.route, "/s"))}}}
				for _, tr := range r.fleet(tc.replicas, cfg, fmt.Sprint(tc.key, "/s")) {
					r.busy(r.ctx, tr, "/search", 10)
					r.busy(r.ctx, tr, "/orders", 20)
				}
				time.Sleep(2000 * time.Second / time.Duration(tc.key))
				allowed, searches := float64(2000*tc.route/tc.key), r.log().to("/search")
				r.between("in all", len(r.log()), 0.98*2000, 2000)
				r.between("searches", len(searches), 0.95*allowed, allowed)
				r.between("most searches in a second", searches.peak(time.Second), 1, float64(tc.route))
			})
		})
	}
}

func TestFleetReplicaWithOnlyLimitedCallsCostsOthersNothing(t *testing.T) {
	for _, target := range []string{"/search", "/?free"} {
		t.Run(target[1:], func(t *testing.T) {
			paceShared(t, func(r *paceRig) {
				limited := weir.Config{Routes: []weir.Route{{Pattern: "/search", Limits: r.limits("6/s")}}}
				if target == "/?free" {
					limited = weir.Config{Partition: paceByAccount, PartitionLimits: paceTiers(r.limits("6/s"))}
				}
				r.busy(r.ctx, r.replica(limited, "100/s"), target, 10)
				r.busy(r.ctx, r.replica(weir.Config{}, "100/s"), "/orders", 10)
				time.Sleep(10 * time.Second)
				r.between("in all", len(r.log()), 980, 1000)
				r.between("limited calls", len(r.log().to(target)), 57, 60)
			})
		})
	}
}

func TestFleetServesManyLimitedAccountsThroughADistantStore(t *testing.T) {
	paceAlone(t, func(r *paceRig) {
		r.store = &storetest.Shared{Latency: 2 * time.Millisecond}
		tr := r.replica(weir.Config{Partition: paceByAccount, PartitionLimits: paceTiers(r.limits("10/s"))}, "1000/s")
		for account := range 20 {
			r.busy(r.ctx, tr, fmt.Sprint("/?", account), 4)
		}
		time.Sleep(5 * time.Second)
		r.between("sent", len(r.log()), 980, 1000)
	})
}

func TestFleetGivesOneBusyReplicaTheWholeLimit(t *testing.T) {
	for _, callers := range []int{1, 32} {
		t.Run(fmt.Sprint(callers), func(t *testing.T) {
			paceShared(t, func(r *paceRig) {
				fleet := r.fleet(8, weir.Config{}, "240/s")
				for _, tr := range fleet[1:] {
					r.launch(r.ctx, tr, "/", 10)
				}
				r.busy(r.ctx, fleet[0], "/", callers)
				time.Sleep(6 * time.Second)
				r.between("sent", len(r.log().from(0).during(time.Second, 6*time.Second)), 0.98*1200, 1200)
			})
		})
	}
}

func TestFleetTakesTurnsAtASlowLimit(t *testing.T) {
	for _, tc := range []struct {
		replicas int
		limit    string
		gap      time.Duration
	}{{50, "1/s", time.Second}, {23, "7/s", time.Second / 7}, {9, "10/m", 6 * time.Second}} {
		t.Run(tc.limit, func(t *testing.T) {
			paceShared(t, func(r *paceRig) {
				for _, tr := range r.fleet(tc.replicas, weir.Config{}, tc.limit) {
					r.busy(r.ctx, tr, "/", 2)
				}
				const rounds = 10
				time.Sleep(time.Duration(rounds*tc.replicas) * tc.gap)
				log, allowed := r.log(), float64(rounds*tc.replicas)
				r.between("sent", len(log), 0.98*allowed, allowed)
				r.between("most in one gap", log.peak(tc.gap), 1, 1)
				r.between("exchanges", r.exchanges(), 1, 2.3*allowed)
				for i := range tc.replicas {
					if turns := len(log.from(i)); turns < rounds-1 {
						r.Errorf("replica %d had %d turns in %d rounds", i, turns, rounds)
					}
				}
			})
		})
	}
}

func TestFleetFallsSilentAtOneReplicasRetryAfter(t *testing.T) {
	for _, limits := range [][]string{{"200/s"}, {"9/s"}, {"40 concurrent"}, nil} {
		t.Run(fmt.Sprint(limits), func(t *testing.T) {
			paceShared(t, func(r *paceRig) {
				var refuse atomic.Bool
				var refusedAt atomic.Int64
				r.serve = func(*http.Request) (*http.Response, error) {
					time.Sleep(80 * time.Millisecond)
					if refuse.Swap(false) {
						refusedAt.Store(int64(r.now()))
						return paceReply(http.StatusTooManyRequests, "Retry-After", "3"), nil
					}
					return paceReply(http.StatusOK), nil
				}
				for _, tr := range r.fleet(8, weir.Config{}, limits...) {
					r.busy(r.ctx, tr, "/", 8)
				}
				time.Sleep(time.Second)
				refuse.Store(true)
				time.Sleep(time.Second)
				r.busy(r.ctx, r.replica(weir.Config{}, limits...), "/", 8)
				time.Sleep(4 * time.Second)

				at := time.Duration(refusedAt.Load())
				r.between("sent during the hold", len(r.log().during(at+5*paceTrip, at+3*time.Second)), 0, 0)
				r.between("sent just after it", len(r.log().during(at+3*time.Second, at+3200*time.Millisecond)), 1, 200)
			})
		})
	}
}

func TestFleetNewReplicaStartsFromWhatIsKnown(t *testing.T) {
	for name, rule := range map[string]weirtest.Rule{
		"learned pace":  {Limit: 20, Burst: 5, Algorithm: weirtest.TokenBucket},
		"stated budget": {Limit: 2400, Window: 2 * time.Minute, Dialect: weirtest.XRateLimitEpoch},
	} {
		t.Run(name, func(t *testing.T) {
			paceShared(t, func(r *paceRig) {
				api := r.api(weirtest.Config{Rules: []weirtest.Rule{rule}, MinLatency: 30 * time.Millisecond})
				first := r.replica(weir.Config{})
				r.launch(r.ctx, first, "/", 2400)
				time.Sleep(time.Minute)
				first.Close()
				before := api.Tally()
				r.busy(r.ctx, r.replica(weir.Config{}), "/", 64)
				time.Sleep(3 * time.Second)
				r.between("accepted", int(api.Tally().Accepted-before.Accepted), 20, 100)
				r.between("refused", int(api.Tally().Refused-before.Refused), 0, 1)
			})
		})
	}
}

func TestFleetRollingOutALimitStaysBetweenTheOldAndTheNew(t *testing.T) {
	paceShared(t, func(r *paceRig) {
		sentIn := func(d time.Duration) int {
			time.Sleep(d)
			return len(r.log().during(r.now()-d, r.now()))
		}
		fast, slow := r.replica(weir.Config{}, "100/s"), r.replica(weir.Config{}, "10/s")
		r.launch(r.ctx, fast, "/", 1000)
		r.between("before", sentIn(3*time.Second), 294, 300)
		r.launch(r.ctx, slow, "/", 200)
		for range 4 {
			r.between("each second of the overlap", sentIn(time.Second), 10, 100)
		}
		fast.Close()
		time.Sleep(200 * time.Millisecond)
		r.between("after", sentIn(5*time.Second), 49, 50)
		r.launch(r.ctx, r.replica(weir.Config{}, "100/s"), "/", 1000)
		slow.Close()
		time.Sleep(200 * time.Millisecond)
		r.between("rolled back", sentIn(3*time.Second), 294, 300)
		r.between("most in a second", r.log().peak(time.Second), 0, 100)
	})
}

func TestFleetEditingALimitRefillsNothing(t *testing.T) {
	paceShared(t, func(r *paceRig) {
		for _, limit := range []string{"10/day", "4/day", "13/day"} {
			r.launch(r.ctx, r.replica(weir.Config{}, limit), "/", 20)
			r.callers.Wait()
		}
		r.between("sent", len(r.log()), 13, 13)
	})
}
