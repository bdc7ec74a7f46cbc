package weir_test

import (
	"context"
	"errors"
	"io"
	"net/http"
	"strings"
	"sync"
	"testing"
	"time"

	"github.com/weir/weir"
	"github.com/weir/weir/queue"
	"github.com/weir/weir/quota"
	"github.com/weir/weir/weirtest"
)

func paceTiers(limits []quota.Limit) func(context.Context, string, string) ([]quota.Limit, error) {
	return func(context.Context, string, string) ([]quota.Limit, error) { return limits, nil }
}

func TestPaceLayeredContractSendsItsRateFromTheStart(t *testing.T) {
	paceBoth(t, func(r *paceRig) {
		r.api(weirtest.Config{MinLatency: 20 * time.Millisecond, MaxLatency: 60 * time.Millisecond})
		cfg := weir.Config{Routes: []weir.Route{{Pattern: "/search", Limits: r.limits("5/s")}}}
		tr := r.replica(cfg, "100/s", "50,000/day", "8 concurrent")
		r.busy(r.ctx, tr, "/search", 20)
		r.busy(r.ctx, tr, "/orders", 20)
		time.Sleep(10 * time.Second)
		log := r.log()
		r.between("in the first second", len(log.during(log[0].at, log[0].at+time.Second)), 100, 100)
		r.between("in all", len(log), 980, 1000)
		r.between("searches", len(log.to("/search")), 47, 50)
		r.between("most searches in a second", log.to("/search").peak(time.Second), 5, 5)
	})
}

func TestPaceRouteAtItsLimitCostsOthersNothing(t *testing.T) {
	paceBoth(t, func(r *paceRig) {
		cfg := weir.Config{MaxWait: -1, Routes: []weir.Route{
			{Pattern: "/search", Limits: r.limits("3/s")},
			{Pattern: "/export", Limits: r.limits("2/h")},
		}}
		for _, tr := range r.fleet(3, cfg, "70/s") {
			r.busy(r.ctx, tr, "/search", 100)
			r.busy(r.ctx, tr, "/export", 100)
			r.busy(r.ctx, tr, "/orders", 2)
		}
		time.Sleep(20 * time.Second)
		log := r.log()
		r.between("in all", len(log), 0.98*1400, 1400)
		r.between("searches", len(log.to("/search")), 57, 60)
		r.between("exports", len(log.to("/export")), 2, 2)
	})
}

func TestPaceTakesFromAllLimitsOrNone(t *testing.T) {
	paceBoth(t, func(r *paceRig) {
		cfg := weir.Config{Routes: []weir.Route{{Pattern: "/search", Limits: r.limits("2/day")}}}
		tr := r.replica(cfg, "7/day")
		for _, step := range []struct {
			target string
			fit    int
		}{{"/search", 2}, {"/orders", 5}} {
			for range step.fit {
				r.succeeds(r.ctx, tr, step.target, 2*paceTrip)
			}
			for range 10 {
				r.refused(r.ctx, tr, step.target, weir.ErrWaitTooLong)
			}
		}
	})
}

func TestPacePartitionThatMustWaitDelaysNoOther(t *testing.T) {
	paceBoth(t, func(r *paceRig) {
		r.serve = func(req *http.Request) (*http.Response, error) {
			if req.URL.RawQuery == "held" {
				return paceReply(http.StatusTooManyRequests, "Retry-After", "90"), nil
			}
			return paceReply(http.StatusOK), nil
		}
		cfg := weir.Config{MaxWait: -1, Partition: paceByAccount, PartitionLimits: paceTiers(r.limits("30/h"))}
		fleet := r.fleet(2, cfg, "200/s")
		for _, tr := range fleet {
			r.launch(r.ctx, tr, "/?held", 50)
			r.launch(r.ctx, tr, "/?spent", 50)
		}
		time.Sleep(time.Second)
		for i := range 30 {
			r.succeeds(r.ctx, fleet[i%2], "/?free", 2*paceTrip)
			time.Sleep(70 * time.Millisecond)
		}
		r.between("sent for the held partition", len(r.log().to("/?held")), 1, 1)
		r.between("sent for the spent partition", len(r.log().to("/?spent")), 30, 30)
	})
}

func TestPacePartitionsShareTheLimitsAboveThem(t *testing.T) {
	for _, target := range []string{"/orders", "/search"} {
		t.Run(target[1:], func(t *testing.T) {
			paceBoth(t, func(r *paceRig) {
				cfg := weir.Config{
					Partition: paceByAccount, PartitionLimits: paceTiers(r.limits("10/s")),
					Routes: []weir.Route{{Pattern: "/search", Limits: r.limits("60/s")}},
				}
				tr := r.replica(cfg, "120/s")
				for account := 'a'; account < 'a'+20; account++ {
					r.busy(r.ctx, tr, target+"?"+string(account), int(account-'a'+1))
				}
				time.Sleep(10 * time.Second)
				allowed := map[string]float64{"/orders": 1200, "/search": 600}[target]
				r.between("in all", len(r.log()), 0.98*allowed, allowed)
				for _, account := range []string{"a", "j", "t"} {
					r.between(account, len(r.log().to(target+"?"+account)), 0.9*allowed/20, 1.1*allowed/20)
				}
			})
		})
	}
}

func TestPaceCallThatNeedsTwoBusyLimitsGetsItsTurns(t *testing.T) {
	for priority, least := range map[queue.Priority]float64{queue.Low: 10, queue.Normal: 10, queue.High: 80} {
		t.Run(priority.String(), func(t *testing.T) {
			paceBoth(t, func(r *paceRig) {
				cfg := weir.Config{
					MaxWait: -1, Partition: paceByAccount, PartitionLimits: paceTiers(r.limits("23/s")),
					Routes: []weir.Route{{Pattern: "/search", Limits: r.limits("7/s")}},
				}
				tr := r.replica(cfg, "150/s")
				r.busy(r.ctx, tr, "/orders?a", 3)
				r.busy(r.ctx, tr, "/search?b", 3)
				time.Sleep(time.Second / 3)
				r.busy(weir.WithPriority(r.ctx, priority), tr, "/search?a", 3)
				time.Sleep(20 * time.Second)
				log := r.log()
				r.between("searches of the busy account", len(log.to("/search?a")), least, 140)
				r.between("all searches", len(log.to("/search")), 0.85*140, 143)
				r.between("all of the busy account", len(log.to("/orders"))+len(log.to("/search?a")), 0.95*460, 468)
			})
		})
	}
}

func TestPaceRefusesACostThatCanNeverFit(t *testing.T) {
	paceBoth(t, func(r *paceRig) {
		tr := r.replica(weir.Config{}, "20/m", "500 tokens/m")
		r.refused(weir.WithCost(r.ctx, "requests", 200), tr, "/", weir.ErrCostTooHigh)
		r.refused(weir.WithCost(r.ctx, "tokens", 501), tr, "/", weir.ErrCostTooHigh)
		r.succeeds(weir.WithCost(r.ctx, "tokens", 500), tr, "/", paceTrip)
	})
}

func TestPaceCostlyCallThatGivesUpHoldsUpNoCheaperOne(t *testing.T) {
	for _, unit := range []string{"requests", "tokens"} {
		t.Run(unit, func(t *testing.T) {
			paceBoth(t, func(r *paceRig) {
				tr := r.replica(weir.Config{}, "100 "+unit+"/m burst 100")
				cost := func(ctx context.Context, n int64) context.Context { return weir.WithCost(ctx, unit, n) }
				r.succeeds(cost(r.ctx, 80), tr, "/", paceTrip)

				r.refused(cost(r.within(time.Second), 90), tr, "/", weir.ErrWaitTooLong)
				r.succeeds(cost(r.ctx, 5), tr, "/", 2*paceTrip)

				ctx, cancel := context.WithCancel(r.ctx)
				r.launch(cost(ctx, 90), tr, "/", 1)
				time.Sleep(time.Second)
				time.AfterFunc(time.Second, cancel)
				r.succeeds(cost(r.ctx, 5), tr, "/", time.Second+2*paceTrip)
			})
		})
	}
}

func TestPaceSpendsAUnitInFullAndStarvesNoCostlyCall(t *testing.T) {
	for _, tc := range []struct {
		unit, limit string
		burst       float64
	}{
		{"tokens", "9000 tokens/m", 0},
		{"tokens", "9000 tokens/m burst 600", 600},
		{"tokens", "9000 tokens/m sliding-log", 0},
		{"tokens", "9000 tokens/m sliding-counter", 0},
		{"tokens", "9000 tokens/m fixed-window", 9000},
		{"requests", "9000/m burst 600", 600},
	} {
		t.Run(tc.limit, func(t *testing.T) {
			paceBoth(t, func(r *paceRig) {
				r.api(weirtest.Config{MinLatency: 10 * time.Millisecond})
				fleet := r.fleet(2, weir.Config{}, tc.limit)
				r.busy(weir.WithCost(r.ctx, tc.unit, 20), fleet[0], "/small", 4)
				r.busy(weir.WithCost(r.ctx, tc.unit, 20), fleet[1], "/small", 4)
				r.busy(weir.WithCost(r.ctx, tc.unit, 300), fleet[1], "/large", 1)
				time.Sleep(10 * time.Minute)
				small, large := len(r.log().to("/small")), len(r.log().to("/large"))
				// Each minute may end with too little left for the costly call.
				r.between("spent", 20*small+300*large, 90000-10*300, 90000+tc.burst)
				r.between("costly calls", large, 50, 300)
			})
		})
	}
}

func TestPaceSettlesEachCostOnce(t *testing.T) {
	for _, limit := range []string{"1000 tokens/day", "1000 tokens/day fixed-window", "1000 tokens/day sliding-log", "1000 tokens/day burst 1000"} {
		t.Run(limit, func(t *testing.T) {
			paceBoth(t, func(r *paceRig) {
				fleet := r.fleet(2, weir.Config{MaxWait: 10 * time.Second}, limit)
				for _, cost := range [][2]int64{{500, 20}, {10, 300}} {
					resp, err := r.open(weir.WithCost(r.ctx, "tokens", cost[0]), fleet[0], "/")
					if err != nil {
						r.Fatal(err)
					}
					resp.Body.Close()
					weir.Settle(resp, "tokens", cost[1])
					weir.Settle(resp, "tokens", cost[1])
				}
				time.Sleep(25 * time.Millisecond)
				r.refused(weir.WithCost(r.ctx, "tokens", 681), fleet[1], "/", weir.ErrWaitTooLong)
				r.succeeds(weir.WithCost(r.ctx, "tokens", 680), fleet[1], "/", 2*paceTrip)
			})
		})
	}
}

func TestPaceRefundWakesAWaitingCall(t *testing.T) {
	paceBoth(t, func(r *paceRig) {
		fleet := r.fleet(2, weir.Config{}, "1000 tokens/m")
		ctx := weir.WithCost(r.ctx, "tokens", 900)
		resp, err := r.open(ctx, fleet[0], "/")
		if err != nil {
			r.Fatal(err)
		}
		defer resp.Body.Close()
		time.AfterFunc(3*time.Second, func() { weir.Settle(resp, "tokens", 10) })
		r.succeeds(ctx, fleet[1], "/", 3*time.Second+25*time.Millisecond)
	})
}

func TestPaceFillsButNeverExceedsAConcurrencyLimit(t *testing.T) {
	paceBoth(t, func(r *paceRig) {
		var mu sync.Mutex
		var inFlight, most int
		count := func(n int) {
			mu.Lock()
			defer mu.Unlock()
			inFlight += n
			most = max(most, inFlight)
		}
		r.serve = func(*http.Request) (*http.Response, error) {
			count(1)
			defer count(-1)
			time.Sleep(130 * time.Millisecond)
			return paceReply(http.StatusOK), nil
		}
		for _, tr := range r.fleet(4, weir.Config{}, "6 concurrent") {
			r.busy(r.ctx, tr, "/", 10)
		}
		time.Sleep(13 * time.Second)
		r.stop()
		r.between("most at once", most, 6, 6)
		r.between("sent", len(r.log()), 0.97*600, 606)
		for i := range r.replicas {
			share := 600 / float64(len(r.replicas))
			r.between("one replica's", len(r.log().from(i)), 0.8*share, 1.2*share)
		}
	})
}

func paceStream(*http.Request) (*http.Response, error) {
	resp := paceReply(http.StatusOK)
	resp.Body, resp.ContentLength = io.NopCloser(strings.NewReader("stream")), -1
	return resp, nil
}

func TestPaceLongCallKeepsItsSlotUntilItEnds(t *testing.T) {
	paceBoth(t, func(r *paceRig) {
		r.serve = paceStream
		fleet := r.fleet(2, weir.Config{}, "1 concurrent")
		resp, err := r.open(r.ctx, fleet[0], "/")
		if err != nil {
			r.Fatal(err)
		}
		if _, err := r.call(weir.WithoutWaiting(r.ctx), fleet[1], "/"); !errors.Is(err, weir.ErrWaitTooLong) || r.now() > 10*time.Millisecond {
			r.Errorf("a call that must not wait got %v after %v", err, r.now())
		}
		next := r.launch(r.ctx, fleet[1], "/", 1)
		time.Sleep(2 * time.Minute)
		r.between("sent while the body is open", len(r.log()), 1, 1)
		resp.Body.Close()
		time.Sleep(4 * paceTrip)
		r.between("ended once it is closed", len(next), 1, 1)
	})
}
