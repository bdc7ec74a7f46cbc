package weir_test

import (
	"errors"
	"fmt"
	"net/http"
	"testing"
	"time"

	"github.com/weir/weir"
	"github.com/weir/weir/internal/storetest"
	"github.com/weir/weir/queue"
	"github.com/weir/weir/weirtest"
)

func TestPaceUrgentCallPassesTheBacklog(t *testing.T) {
	for _, rate := range []time.Duration{2, 10, 100, 450} {
		t.Run(fmt.Sprint(int(rate)), func(t *testing.T) {
			paceBoth(t, func(r *paceRig) {
				cfg := weir.Config{MaxQueue: 1000, MaxWait: -1, Partition: paceByAccount, Routes: []weir.Route{{Pattern: "/pay", Limits: r.limits("1000/s")}}}
				fleet := r.fleet(2, cfg, fmt.Sprint(int(rate), "/s"))
				low, high := weir.WithPriority(r.ctx, queue.Low), weir.WithPriority(r.ctx, queue.High)
				r.launch(low, fleet[0], "/bulk", 1001)
				slot := 1010 * time.Millisecond / rate
				for i := range time.Duration(10) {
					time.Sleep(slot * (20 + i) / 7)
					r.succeeds(high, fleet[0], "/", 2*slot)
					r.succeeds(high, fleet[0], "/pay", 2*slot)
					r.succeeds(high, fleet[0], "/?account", 2*slot)
					r.succeeds(high, fleet[1], "/", 2*slot+250*time.Millisecond)
				}
				r.between("bulk calls", len(r.log().to("/bulk")), 20, 1000)
				r.between("most in a second", r.log().peak(time.Second), 1, float64(rate))
			})
		})
	}
}

func TestPaceSlowBulkCallsDoNotMakeAQuickOneLookHopeless(t *testing.T) {
	paceBoth(t, func(r *paceRig) {
		r.serve = func(req *http.Request) (*http.Response, error) {
			if req.URL.Path == "/export" {
				time.Sleep(20 * time.Second)
			}
			return paceReply(http.StatusOK), nil
		}
		tr := r.replica(weir.Config{}, "10/s")
		r.busy(weir.WithPriority(r.ctx, queue.Low), tr, "/export", 300)
		time.Sleep(30 * time.Second)
		r.succeeds(weir.WithPriority(r.within(3*time.Second), queue.High), tr, "/pay", 202*time.Millisecond)
	})
}

func TestPaceSlowsLowPriorityButNeverStarvesIt(t *testing.T) {
	for _, rate := range []int{4, 150} {
		t.Run(fmt.Sprint(rate), func(t *testing.T) {
			paceBoth(t, func(r *paceRig) {
				for i, tr := range r.fleet(3, weir.Config{}, fmt.Sprint(rate, "/s")) {
					p := queue.Low + queue.Priority(i)
					r.busy(weir.WithPriority(r.ctx, p), tr, "/"+p.String(), 5)
				}
				time.Sleep(1200 * time.Second / time.Duration(rate))
				r.between("in all", len(r.log()), 0.98*1200, 1200)
				r.between("high", len(r.log().to("/high")), 0.6*1200, 1200)
				r.between("normal", len(r.log().to("/normal")), 0.03*1200, 1200)
				r.between("low", len(r.log().to("/low")), 0.03*1200, 1200)
			})
		})
	}
}

func TestPaceUrgentCallsOfAnotherAccountStarveNoBulkWork(t *testing.T) {
	for _, callers := range []int{1, 2, 20} {
		t.Run(fmt.Sprint(callers), func(t *testing.T) {
			paceBoth(t, func(r *paceRig) {
				r.api(weirtest.Config{MinLatency: time.Millisecond, MaxLatency: 30 * time.Millisecond})
				tr := r.replica(weir.Config{Partition: paceByAccount}, "20/s", "30 concurrent")
				r.busy(weir.WithPriority(r.ctx, queue.Low), tr, "/low", 10)
				r.busy(weir.WithPriority(r.ctx, queue.High), tr, "/high?account", callers)
				time.Sleep(30 * time.Second)
				r.between("in all", len(r.log()), 0.98*600, 600)
				r.between("low", len(r.log().to("/low")), 0.03*600, 0.55*600)
			})
		})
	}
}

func TestPaceUrgentCallWakesWhenItsRouteHasRoom(t *testing.T) {
	paceBoth(t, func(r *paceRig) {
		r.serve = paceStream
		cfg := weir.Config{Partition: paceByAccount, Routes: []weir.Route{{Pattern: "/pay", Limits: r.limits("1 concurrent")}}}
		fleet := r.fleet(2, cfg, "50/s")
		resp, err := r.open(r.ctx, fleet[1], "/pay")
		if err != nil {
			r.Fatal(err)
		}
		defer resp.Body.Close()
		r.busy(weir.WithPriority(r.ctx, queue.Low), fleet[0], "/bulk?account", 10)
		time.Sleep(110 * time.Millisecond)
		time.AfterFunc(time.Second, func() { resp.Body.Close() })
		r.succeeds(weir.WithPriority(r.ctx, queue.High), fleet[0], "/pay", 1100*time.Millisecond)
	})
}

func TestPaceTenantsTakeTurns(t *testing.T) {
	for _, small := range []string{"/small", "/small/route", "/small?account"} {
		t.Run(small[1:], func(t *testing.T) {
			paceBoth(t, func(r *paceRig) {
				cfg := weir.Config{Partition: paceByAccount, Routes: []weir.Route{{Pattern: "/small/route", Limits: r.limits("1000/s")}}}
				tr := r.replica(cfg, "160/s")
				r.busy(weir.WithTenant(r.ctx, "large"), tr, "/large", 900)
				r.busy(weir.WithTenant(r.ctx, "small"), tr, small, 3)
				time.Sleep(5 * time.Second)
				r.between("in all", len(r.log()), 0.98*800, 800)
				r.between("the small tenant's", len(r.log().to("/small")), 0.95*400, 1.05*400)
			})
		})
	}
}

func TestPaceFullQueueShedsTheLowestPriorityThenTheLargestTenant(t *testing.T) {
	paceBoth(t, func(r *paceRig) {
		tr := r.replica(weir.Config{MaxQueue: 7}, "6/m")
		r.succeeds(r.ctx, tr, "/", paceTrip)
		low := r.launch(weir.WithPriority(r.ctx, queue.Low), tr, "/", 1)
		large := r.launch(weir.WithTenant(r.ctx, "large"), tr, "/", 5)
		small := r.launch(weir.WithTenant(r.ctx, "small"), tr, "/", 1)
		r.refused(weir.WithPriority(r.ctx, queue.Low), tr, "/", weir.ErrQueueFull)

		for _, shed := range []<-chan error{low, large} {
			r.launch(weir.WithTenant(r.ctx, "new"), tr, "/", 1)
			if len(shed) != 1 || !errors.Is(<-shed, weir.ErrQueueFull) {
				r.Fatal("a newcomer did not displace the call that it should")
			}
		}
		r.refused(weir.WithTenant(r.ctx, "large"), tr, "/", weir.ErrQueueFull)
		r.between("other calls shed", len(large)+len(small), 0, 0)
	})
}

func TestPaceTenantGainsNothingBySpreadingItsCalls(t *testing.T) {
	accounts := make([]string, 30)
	for i := range accounts {
		accounts[i] = fmt.Sprint("/large?", i)
	}
	for name, targets := range map[string][]string{
		"over two routes":    {"/large", "/route"},
		"over many accounts": accounts,
		"over both":          append(accounts, "/large", "/route"),
	} {
		t.Run(name, func(t *testing.T) {
			paceBoth(t, func(r *paceRig) {
				cfg := weir.Config{Partition: paceByAccount, Routes: []weir.Route{{Pattern: "/route", Limits: r.limits("1000/s")}}}
				tr := r.replica(cfg, "160/s")
				for _, target := range targets {
					r.busy(weir.WithTenant(r.ctx, "large"), tr, target, 900/len(targets))
				}
				r.busy(weir.WithTenant(r.ctx, "small"), tr, "/small", 3)
				time.Sleep(5 * time.Second)
				r.between("the small tenant's", len(r.log().to("/small")), 0.95*400, 1.05*400)
				for _, target := range targets {
					r.between(target, len(r.log().to(target)), 100/float64(len(targets)), 400)
				}
			})
		})
	}
}

func TestPaceTenantBusyElsewhereKeepsTurnsOnASlowRoute(t *testing.T) {
	paceBoth(t, func(r *paceRig) {
		tr := r.replica(weir.Config{Routes: []weir.Route{{Pattern: "/search/", Limits: r.limits("6/s")}}}, "100/s")
		busy := weir.WithTenant(r.ctx, "busy")
		r.busy(busy, tr, "/other", 20)
		r.busy(busy, tr, "/search/busy", 5)
		r.busy(weir.WithTenant(r.ctx, "modest"), tr, "/search/modest", 5)
		time.Sleep(10 * time.Second)
		r.between("the busy tenant's searches", len(r.log().to("/search/busy")), 18, 32)
	})
}

func TestPaceBacklogOnOneRouteLeavesRoomForOthers(t *testing.T) {
	paceBoth(t, func(r *paceRig) {
		tr := r.replica(weir.Config{MaxQueue: 20, Routes: []weir.Route{{Pattern: "/search", Limits: r.limits("6/m")}}}, "100/s")
		r.succeeds(r.ctx, tr, "/search", paceTrip)
		searches := r.launch(r.ctx, tr, "/search", 20)
		for range 10 {
			r.succeeds(r.ctx, tr, "/pay", 20*time.Millisecond)
		}
		r.between("searches shed", len(searches), 1, 1)
	})
}

func TestPaceCallThatWillNotWaitShedsNoOther(t *testing.T) {
	paceBoth(t, func(r *paceRig) {
		r.serve = paceStream
		tr := r.replica(weir.Config{MaxQueue: 2}, "1 concurrent")
		resp, err := r.open(r.ctx, tr, "/")
		if err != nil {
			r.Fatal(err)
		}
		defer resp.Body.Close()
		waiting := r.launch(weir.WithPriority(r.ctx, queue.Low), tr, "/", 2)
		time.Sleep(10 * time.Millisecond)
		r.refused(weir.WithoutWaiting(r.ctx), tr, "/", weir.ErrWaitTooLong)
		r.between("calls shed", len(waiting), 0, 0)
	})
}

func TestPaceCallThatWillNotWaitOutlastsADistantStore(t *testing.T) {
	paceShared(t, func(r *paceRig) {
		r.store = &storetest.Shared{Latency: 40 * time.Millisecond}
		tr, ctx := r.replica(weir.Config{}, "100/s burst 100"), weir.WithoutWaiting(r.ctx)
		// The second call arrives while nobody knows how far off the store is.
		first := r.launch(ctx, tr, "/", 1)
		time.Sleep(time.Millisecond)
		r.succeeds(ctx, tr, "/", 250*time.Millisecond)
		if err := <-first; err != nil {
			r.Error(err)
		}
	})
}
