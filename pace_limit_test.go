package weir_test

import (
	"context"
	"errors"
	"fmt"
	"math/rand/v2"
	"net/http"
	"sync/atomic"
	"testing"
	"time"
	_ "time/tzdata" // for hosts without a zone database

	"github.com/weir/weir"
	"github.com/weir/weir/weirtest"
)

func paceBucket(rate, burst int64, least, most time.Duration) weirtest.Config {
	return weirtest.Config{
		Rules:      []weirtest.Rule{{Limit: rate, Burst: burst, Algorithm: weirtest.TokenBucket}},
		MinLatency: least, MaxLatency: most,
	}
}

func TestPaceUsesTheWholeLimit(t *testing.T) {
	for _, rate := range []int64{3, 50, 730} {
		t.Run(fmt.Sprint(rate), func(t *testing.T) {
			paceBoth(t, func(r *paceRig) {
				api := r.api(paceBucket(rate, max(rate/10, 2), 20*time.Millisecond, 60*time.Millisecond))
				r.busy(r.ctx, r.replica(weir.Config{}, fmt.Sprint(rate, "/s")), "/", 64)
				time.Sleep(time.Duration(2000/rate+3) * time.Second)
				allowed := float64(rate) * r.now().Seconds()
				r.between("accepted", int(api.Tally().Accepted), 0.98*allowed, allowed)
				r.between("refused", int(api.Tally().Refused), 0, 0)
			})
		})
	}
}

func TestPaceIsKeptWhileHalfTheCallersCancel(t *testing.T) {
	for _, rate := range []int64{20, 170} {
		t.Run(fmt.Sprint(rate), func(t *testing.T) {
			paceBoth(t, func(r *paceRig) {
				api := r.api(paceBucket(rate, 2, 0, 0))
				tr := r.replica(weir.Config{}, fmt.Sprint(rate, "/s"))
				r.busy(r.ctx, tr, "/", 32)
				var canceled atomic.Int64
				for i := range uint64(32) {
					r.callers.Go(func() {
						for dice := rand.New(rand.NewPCG(i, 1)); r.ctx.Err() == nil; {
							ctx, cancel := context.WithCancel(r.ctx)
							time.AfterFunc(time.Duration(dice.Int64N(int64(100*time.Second)/rate)), cancel)
							if _, err := r.call(ctx, tr, "/"); errors.Is(err, context.Canceled) {
								canceled.Add(1)
							}
						}
					})
				}
				time.Sleep(time.Duration(1000/rate) * time.Second)
				allowed := float64(rate) * r.now().Seconds()
				r.between("accepted", int(api.Tally().Accepted), 0.98*allowed, allowed)
				r.between("refused", int(api.Tally().Refused), 0, 0)
				r.between("canceled", int(canceled.Load()), 200, 2000)
			})
		})
	}
}

func TestPaceUnderOverloadEndsInRepliesThatCallersReceive(t *testing.T) {
	for _, tc := range []struct {
		rate, demand          int64
		deadline, least, most time.Duration
	}{
		{50, 100, 5 * time.Second, 200 * time.Millisecond, 200 * time.Millisecond},
		{35, 120, 2 * time.Second, 100 * time.Millisecond, 500 * time.Millisecond},
	} {
		t.Run(fmt.Sprint(tc.rate), func(t *testing.T) {
			paceBoth(t, func(r *paceRig) {
				r.api(paceBucket(tc.rate, tc.rate, tc.least, tc.most))
				fleet := r.fleet(3, weir.Config{}, fmt.Sprint(tc.rate, "/s"))
				var received, lost atomic.Int64
				for i := 0; r.now() < 30*time.Second; i++ {
					r.callers.Go(func() {
						_, err := r.call(r.within(tc.deadline), fleet[i%3], "/")
						if e, _ := errors.AsType[*weir.Error](err); err == nil {
							received.Add(1)
						} else if e == nil || e.Sent || !errors.Is(err, weir.ErrWaitTooLong) {
							lost.Add(1)
						}
					})
					time.Sleep(time.Second / time.Duration(tc.demand))
				}
				r.between("received", int(received.Load()), 0.95*30*float64(tc.rate), 30*float64(tc.rate))
				r.callers.Wait()
				r.between("failed but not refused unsent", int(lost.Load()), 0, 0)
			})
		})
	}
}

func TestPaceRefusesAtOnceAWaitThatCannotFit(t *testing.T) {
	paceBoth(t, func(r *paceRig) {
		tr := r.replica(weir.Config{MaxWait: 18 * time.Second}, "12/m")
		r.succeeds(weir.WithoutWaiting(r.ctx), tr, "/", paceTrip)
		if wait := r.refused(r.within(100*time.Millisecond), tr, "/", weir.ErrWaitTooLong); wait.Round(time.Second) != 5*time.Second {
			r.Errorf("RetryAfter is %v, want about 5s", wait)
		}
		r.refused(weir.WithoutWaiting(r.ctx), tr, "/", weir.ErrWaitTooLong)

		// The refusals spent nothing, so three more calls fit MaxWait.
		errs := r.launch(r.ctx, tr, "/", 3)
		r.refused(r.ctx, tr, "/", weir.ErrWaitTooLong)
		if err := errors.Join(<-errs, <-errs, <-errs); err != nil {
			r.Error(err)
		}
	})
}

func TestPaceRefusesAtOnceBehindOtherAccountsCalls(t *testing.T) {
	paceBoth(t, func(r *paceRig) {
		tr := r.replica(weir.Config{Partition: paceByAccount}, "10/s")
		for _, account := range []string{"a", "b", "c"} {
			r.launch(r.ctx, tr, "/?"+account, 20)
		}
		time.Sleep(50 * time.Millisecond)
		r.refused(r.within(4*time.Second), tr, "/?a", weir.ErrWaitTooLong)
		r.succeeds(r.within(time.Second), tr, "/?d", time.Second)
		r.succeeds(r.within(6*time.Second), tr, "/?a", 6*time.Second)
	})
}

func TestPaceRefusesAtOnceBehindCostsUnlessTheyAreOverstated(t *testing.T) {
	for _, limit := range []string{"1000 tokens/s", "1000 tokens/s burst 1000", "1000 tokens/s fixed-window"} {
		t.Run(limit, func(t *testing.T) {
			paceBoth(t, func(r *paceRig) {
				tr := r.replica(weir.Config{}, limit)
				cost := func(ctx context.Context) context.Context { return weir.WithCost(ctx, "tokens", 500) }
				resp, err := r.open(cost(r.ctx), tr, "/")
				if err != nil {
					r.Fatal(err)
				}
				defer resp.Body.Close()
				r.launch(cost(r.ctx), tr, "/", 20)
				time.Sleep(50 * time.Millisecond)
				r.refused(cost(r.within(7*time.Second)), tr, "/", weir.ErrWaitTooLong)
				r.succeeds(cost(r.within(11*time.Second)), tr, "/", 11*time.Second)

				weir.Settle(resp, "tokens", 5)
				r.launch(cost(r.ctx), tr, "/", 20)
				time.Sleep(50 * time.Millisecond)
				r.between("refused at once", len(r.launch(cost(r.within(7*time.Second)), tr, "/", 1)), 0, 0)
			})
		})
	}
}

func TestPaceCanceledCallsLeaveNoWaitBehind(t *testing.T) {
	paceBoth(t, func(r *paceRig) {
		fleet := r.fleet(2, weir.Config{}, "10/s")
		for i, next := range fleet {
			cancels := make([]context.CancelFunc, 50)
			for j := range cancels {
				ctx, cancel := context.WithCancel(r.ctx)
				cancels[j] = cancel
				r.launch(ctx, fleet[0], "/", 1)
			}
			time.Sleep(330 * time.Millisecond)
			for _, j := range rand.New(rand.NewPCG(1, 2)).Perm(50) {
				cancels[j]()
			}
			r.callers.Wait()
			// Another replica cannot use the slot that the first had booked.
			r.succeeds(r.ctx, next, "/", time.Duration(i+1)*102*time.Millisecond)
		}
	})
}

func TestPaceNeverOverfillsAWindow(t *testing.T) {
	for _, tc := range []struct {
		limit  string
		n      int
		window time.Duration
	}{
		{"17 per 30 seconds", 17, 30 * time.Second},
		{"17 per 30 seconds sliding-log", 17, 30 * time.Second},
		{"130/s", 130, time.Second},
		{"7 per 250ms", 7, 250 * time.Millisecond},
	} {
		t.Run(tc.limit, func(t *testing.T) {
			paceBoth(t, func(r *paceRig) {
				fleet := r.fleet(3, weir.Config{}, tc.limit)
				for _, idle := range []time.Duration{tc.window / 3, 3 * tc.window, time.Hour} {
					from := r.now()
					ctx, cancel := context.WithCancel(r.ctx)
					for _, tr := range fleet {
						r.busy(ctx, tr, "/", 5)
					}
					time.Sleep(4 * tc.window)
					cancel()
					r.between("sent", len(r.log().during(from, r.now())), 3.4*float64(tc.n), 4*float64(tc.n))
					time.Sleep(idle)
				}
				r.between("most in a window", r.log().peak(tc.window), 0.98*float64(tc.n), float64(tc.n))
			})
		})
	}
}

func TestPaceMakingUpForLatenessOverfillsNoWindow(t *testing.T) {
	for _, rate := range []int{7, 60, 130} {
		t.Run(fmt.Sprint(rate), func(t *testing.T) {
			paceBoth(t, func(r *paceRig) {
				r.serve = paceStream
				tr := r.replica(weir.Config{}, fmt.Sprint(rate, "/s"), "1 concurrent")
				resp, err := r.open(r.ctx, tr, "/")
				if err != nil {
					r.Fatal(err)
				}
				r.busy(r.ctx, tr, "/", 3)
				time.Sleep(2 * time.Second)
				resp.Body.Close()
				time.Sleep(2 * time.Second)
				r.between("most in a second", r.log().peak(time.Second), float64(rate-1), float64(rate))
			})
		})
	}
}

func TestPaceACancelledCallsSlotOverfillsNoWindow(t *testing.T) {
	for _, tc := range []struct {
		n      int
		window time.Duration
	}{{2, time.Second}, {8, time.Second}, {2, 200 * time.Millisecond}} {
		t.Run(fmt.Sprint(tc.n, " per ", tc.window), func(t *testing.T) {
			paceBoth(t, func(r *paceRig) {
				tr := r.replica(weir.Config{}, fmt.Sprint(tc.n, " per ", tc.window))
				gap := tc.window / time.Duration(tc.n)
				for late := time.Duration(0); late < gap/4; late += gap / 64 {
					r.succeeds(r.ctx, tr, "/", 2*paceTrip)
					ctx, cancel := context.WithCancel(r.ctx)
					r.launch(ctx, tr, "/", 1)
					time.Sleep(gap - time.Millisecond)
					cancel()
					time.Sleep(late + time.Millisecond)
					r.launch(r.ctx, tr, "/", tc.n+1)
					time.Sleep(4 * tc.window)
				}
				r.between("most in a window", r.log().peak(tc.window), float64(tc.n), float64(tc.n))
			})
		})
	}
}

func TestPaceDaysFollowTheirZoneAcrossAClockChange(t *testing.T) {
	zone, err := time.LoadLocation("America/New_York")
	if err != nil {
		t.Fatal(err)
	}
	for _, start := range []time.Time{time.Date(2000, time.April, 1, 0, 0, 0, 0, zone), time.Date(2000, time.October, 28, 0, 0, 0, 0, zone)} {
		t.Run(start.Month().String(), func(t *testing.T) {
			paceBoth(t, func(r *paceRig) {
				time.Sleep(time.Until(start))
				r.busy(r.ctx, r.replica(weir.Config{MaxWait: -1}, "3/day America/New_York"), "/", 2)
				time.Sleep(time.Until(start.AddDate(0, 0, 3).Add(-time.Second)))
				r.between("in all", len(r.log()), 9, 9)
				for day := range 3 {
					midnight := start.AddDate(0, 0, day).Sub(r.start)
					r.between("just after midnight", len(r.log().during(midnight, midnight+time.Second)), 3, 3)
				}
			})
		})
	}
}

func TestPaceLetsABurstGoAtOnce(t *testing.T) {
	paceBoth(t, func(r *paceRig) {
		r.busy(r.ctx, r.replica(weir.Config{}, "10/s burst 25"), "/", 40)
		time.Sleep(10 * time.Second)
		r.between("at once", len(r.log().during(0, 10*time.Millisecond)), 25, 25)
		r.between("in all", len(r.log()), 25+98, 25+100)
	})
}

func TestPaceCountsEachOfCallsInQuickSuccession(t *testing.T) {
	paceAlone(t, func(r *paceRig) {
		tr := r.replica(weir.Config{Partition: paceByAccount}, "100/day burst 100")
		now := weir.WithoutWaiting(r.ctx)
		for i := range 100 {
			r.succeeds(now, tr, fmt.Sprint("/?", i/30), 0)
			if i == 44 {
				r.between("used", int(tr.Stats()[0].Limits[0].Used), 45, 45)
			}
		}
		r.refused(now, tr, "/?3", weir.ErrWaitTooLong)
		r.refused(now, tr, "/?0", weir.ErrWaitTooLong)
	})
}

func TestPaceHoldStopsCallsInQuickSuccession(t *testing.T) {
	paceBoth(t, func(r *paceRig) {
		tr := r.replica(weir.Config{MaxWait: time.Second}, "1000/s burst 1000")
		for range 10 {
			r.succeeds(r.ctx, tr, "/", paceTrip)
		}
		r.serve = func(*http.Request) (*http.Response, error) {
			return paceReply(http.StatusTooManyRequests, "Retry-After", "30"), nil
		}
		if _, err := r.call(r.ctx, tr, "/"); err == nil {
			r.Error("a refused call succeeded")
		}
		r.refused(r.ctx, tr, "/", weir.ErrWaitTooLong)
	})
}

func TestPaceHoldReachesWaitingCallsWhichResumeEvenly(t *testing.T) {
	paceBoth(t, func(r *paceRig) {
		var calls atomic.Int64
		r.serve = func(*http.Request) (*http.Response, error) {
			switch calls.Add(1) {
			case 5:
				// A shorter wait that arrives later must not cut the longer one short.
				time.Sleep(300 * time.Millisecond)
				return paceReply(http.StatusTooManyRequests, "Retry-After", "1"), nil
			case 6:
				return paceReply(http.StatusTooManyRequests, "Retry-After", "2"), nil
			}
			return paceReply(http.StatusOK), nil
		}
		var errs []<-chan error
		for _, tr := range r.fleet(3, weir.Config{}, "10/s") {
			errs = append(errs, r.launch(r.ctx, tr, "/", 20))
		}
		for i := range 60 {
			if err := <-errs[i%3]; err != nil {
				r.Error(err)
			}
		}
		log := r.log()
		if gap := log[6].at - log[5].at; gap < 2*time.Second || gap > 2200*time.Millisecond {
			r.Errorf("the hold lasted %v, want 2s", gap)
		}
		r.between("most in 90 ms", log.peak(90*time.Millisecond), 1, 1)
		r.between("in the 3 s after", len(log.during(log[6].at, log[6].at+3*time.Second)), 28, 30)
	})
}

func TestPaceHoldRefusesTheWaitingCallsThatItOutlasts(t *testing.T) {
	paceBoth(t, func(r *paceRig) {
		r.serve = func(*http.Request) (*http.Response, error) {
			time.Sleep(50 * time.Millisecond)
			return paceReply(http.StatusTooManyRequests, "Retry-After", "40"), nil
		}
		fleet := r.fleet(2, weir.Config{}, "2/s")
		r.launch(r.ctx, fleet[0], "/", 1)
		patient := r.launch(r.ctx, fleet[1], "/", 1)
		if err := <-r.launch(r.within(10*time.Second), fleet[1], "/", 1); !errors.Is(err, weir.ErrWaitTooLong) || r.now() > 100*time.Millisecond {
			r.Errorf("got %v after %v, want ErrWaitTooLong as the hold begins", err, r.now())
		}
		r.between("patient calls ended", len(patient), 0, 0)
	})
}
