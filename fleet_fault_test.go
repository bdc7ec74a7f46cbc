package weir_test

import (
	"context"
	"errors"
	"net/http"
	"sync/atomic"
	"syscall"
	"testing"
	"time"

	"github.com/weir/weir"
	"github.com/weir/weir/internal/store"
	"github.com/weir/weir/retry"
)

// A fleetCable is one replica's way to the shared store. Once it is cut,
// exchanges hang until the test ends, as if the replica had died.
type fleetCable struct {
	store store.Backend
	ended <-chan struct{}
	cut   atomic.Bool
}

func (c *fleetCable) Backend() store.Backend { return c }

func (c *fleetCable) Watch(f func(store.Notice)) func() { return c.store.Watch(f) }

func (c *fleetCable) Exchange(ctx context.Context, x *store.Exchange) error {
	if c.cut.Load() {
		<-c.ended
		return errors.New("the cable is cut")
	}
	return c.store.Exchange(ctx, x)
}

// mortal starts a replica that the returned function cuts off from the store.
func (r *paceRig) mortal(cfg weir.Config, limits ...string) (tr *weir.Transport, kill func()) {
	shared, cable := r.store, &fleetCable{store: r.store.Backend(), ended: r.ctx.Done()}
	r.store = cable
	defer func() { r.store = shared }()
	return r.replica(cfg, limits...), func() { cable.cut.Store(true) }
}

func TestFleetGetsADeadReplicasSlotsBackWithinALease(t *testing.T) {
	paceShared(t, func(r *paceRig) {
		r.serve = paceStream
		doomed, kill := r.mortal(weir.Config{}, "2 concurrent")
		for range 2 {
			resp, err := r.open(r.ctx, doomed, "/")
			if err != nil {
				r.Fatal(err)
			}
			defer resp.Body.Close()
		}
		waiting := r.launch(r.ctx, r.replica(weir.Config{}, "2 concurrent"), "/", 5)
		time.Sleep(47 * time.Second)
		r.between("ended while it lives", len(waiting), 0, 0)
		kill()
		time.Sleep(store.Lease.Duration())
		r.between("ended a lease after its death", len(waiting), 5, 5)
	})
}

func TestFleetClosesTheGapThatADeadReplicaLeavesInLine(t *testing.T) {
	for _, limit := range []string{"2/s", "300/s"} {
		t.Run(limit, func(t *testing.T) {
			paceShared(t, func(r *paceRig) {
				doomed, kill := r.mortal(weir.Config{}, limit)
				for _, tr := range append(r.fleet(3, weir.Config{}, limit), doomed) {
					r.busy(r.ctx, tr, "/", 8)
				}
				time.Sleep(3 * time.Second)
				kill()
				time.Sleep(10 * time.Second)
				allowed := 13 * float64(r.limits(limit)[0].Count)
				r.between("sent", len(r.log()), 0.98*allowed-1, allowed)
			})
		})
	}
}

func TestFleetCallersKeepTheirDeadlinesWhileTheStoreHangs(t *testing.T) {
	paceShared(t, func(r *paceRig) {
		tr, kill := r.mortal(weir.Config{}, "100/s")
		kill()
		errs := r.launch(r.within(50*time.Millisecond), tr, "/", 100)
		for range 100 {
			if err := <-errs; !errors.Is(err, context.DeadlineExceeded) || r.now() > 50*time.Millisecond {
				r.Fatalf("got %v after %v, want the deadline's error in 50ms", err, r.now())
			}
		}
	})
}

var fleetOnce = weir.Config{Retry: retry.Policy{MaxAttempts: 1}}

// trip opens the circuit with calls through tr, and leaves the server healed
// but slow, answering after a second.
func (r *paceRig) trip(tr *weir.Transport) {
	var healed atomic.Bool
	r.serve = func(req *http.Request) (*http.Response, error) {
		if !healed.Load() {
			return paceReply(http.StatusInternalServerError), nil
		}
		select {
		case <-time.After(time.Second):
			return paceReply(http.StatusOK), nil
		case <-req.Context().Done():
			return nil, req.Context().Err()
		}
	}
	r.launch(r.ctx, tr, "/failing", 10)
	r.callers.Wait()
	time.Sleep(10 * paceTrip)
	r.refused(r.ctx, tr, "/", weir.ErrCircuitOpen)
	healed.Store(true)
}

func TestFleetSendsOneProbe(t *testing.T) {
	paceBoth(t, func(r *paceRig) {
		fleet := r.fleet(4, fleetOnce, "1000/s")
		r.trip(fleet[0])
		r.refused(r.ctx, fleet[3], "/", weir.ErrCircuitOpen)
		time.Sleep(10 * time.Second)
		for _, tr := range fleet {
			r.launch(r.ctx, tr, "/probe", 25)
		}
		r.callers.Wait()
		r.between("probes", len(r.log().to("/probe")), 1, 1)
		time.Sleep(10 * paceTrip)
		for _, tr := range fleet {
			r.launch(r.ctx, tr, "/after", 25)
		}
		time.Sleep(200 * time.Millisecond)
		r.between("in flight once it has closed", len(r.log().to("/after")), 100, 100)
	})
}

func TestFleetProbesAgainAfterACanceledProbe(t *testing.T) {
	paceBoth(t, func(r *paceRig) {
		fleet := r.fleet(2, fleetOnce, "1000/s")
		r.trip(fleet[0])
		time.Sleep(10 * time.Second)
		ctx, cancel := context.WithCancel(r.ctx)
		r.launch(ctx, fleet[0], "/probe", 1)
		time.Sleep(100 * time.Millisecond)
		cancel()
		time.Sleep(100 * time.Millisecond)
		r.between("probes", len(r.log().to("/probe")), 1, 1)
		r.succeeds(r.ctx, fleet[1], "/", 1100*time.Millisecond)
	})
}

func TestFleetProbesAgainAfterTheProbingReplicaDies(t *testing.T) {
	paceShared(t, func(r *paceRig) {
		doomed, kill := r.mortal(fleetOnce, "1000/s")
		survivor := r.replica(fleetOnce, "1000/s")
		r.trip(doomed)
		time.Sleep(10 * time.Second)
		r.launch(r.ctx, doomed, "/probe", 1)
		time.Sleep(100 * time.Millisecond)
		kill()
		r.refused(r.ctx, survivor, "/", weir.ErrCircuitOpen)
		time.Sleep(30 * time.Second)
		r.succeeds(r.ctx, survivor, "/", 1100*time.Millisecond)
	})
}

func TestFleetStopsOnlyTheReplicaWhoseNetworkIsBroken(t *testing.T) {
	paceShared(t, func(r *paceRig) {
		cfg := fleetOnce
		cfg.Base = paceBase(func(*http.Request) (*http.Response, error) { return nil, syscall.ECONNREFUSED })
		broken, healthy := r.replica(cfg, "1000/s"), r.fleet(3, fleetOnce, "1000/s")
		r.launch(r.ctx, broken, "/", 30)
		r.callers.Wait()
		r.refused(r.ctx, broken, "/", weir.ErrCircuitOpen)
		time.Sleep(time.Second)
		for _, tr := range healthy {
			r.succeeds(r.ctx, tr, "/", 3*paceTrip)
		}
		time.Sleep(time.Minute)
		r.trip(healthy[0])
		for _, tr := range healthy {
			r.refused(r.ctx, tr, "/", weir.ErrCircuitOpen)
		}
	})
}
