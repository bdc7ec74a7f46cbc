package weir

import (
	"context"
	"fmt"
	"net/http"
	"sync"
	"sync/atomic"
	"time"

	"github.com/weir/weir/internal/admit"
	"github.com/weir/weir/internal/resend"
	"github.com/weir/weir/shaper"
)

// A Transport is an [http.RoundTripper] that paces, retries and, when the
// downstream keeps failing, refuses the calls made through it.
//
// It is safe for concurrent use. What it counts and learns lives in it, so make
// one with [New] and share it between all the clients of an API.
type Transport struct {
	cfg        Config // resolved
	router     *router
	shaper     *shaper.Group
	tiers      *tiers    // nil without Config.PartitionLimits
	observer   *observer // nil if nobody listens
	budget     *resend.Budget
	clock      clock
	keyHeaders resend.KeyHeaders

	closeOnce sync.Once
	closed    chan struct{}
	calls     gate
}

// New returns a Transport, or an error that names the field of cfg at fault.
// Later changes to cfg's slices and maps have no effect.
func New(cfg Config) (*Transport, error) {
	router, err := newRouter(cfg.Routes)
	if err == nil {
		err = cfg.validate()
	}
	if err != nil {
		return nil, fmt.Errorf("weir: Config.%w", err)
	}
	cfg = cfg.resolved()
	t := &Transport{
		cfg:        cfg,
		router:     router,
		observer:   newObserver(&cfg),
		budget:     resend.NewBudget(cfg.Retry.Budget, cfg.MaxKeys),
		keyHeaders: resend.NewKeyHeaders(cfg.Retry),
		closed:     make(chan struct{}),
		calls:      gate{drained: make(chan struct{})},
	}
	t.shaper = shaper.New(cfg.forShaper(t.observer))
	if cfg.PartitionLimits != nil {
		t.tiers = newTiers(&t.cfg, t.shaper, t.observer)
	}
	return t, nil
}

// RoundTrip waits for the request's turn, sends it, and sends it again while
// that is safe and may help. When retries end it returns the last response with
// a nil error, unless that would hide a write whose outcome is unknown. Its
// errors are of type [*Error].
func (t *Transport) RoundTrip(req *http.Request) (*http.Response, error) {
	var c call // a literal would be built beside it, and double the frame
	c.t, c.req, c.body = t, req, resend.NewBody(req, t.bodyBuffer())
	if req.URL == nil {
		c.body.Close()
		return nil, c.failure(ReasonBadRequest, errNoURL)
	}
	if c.route = t.router.match(req); c.route.bypass {
		return t.cfg.Base.RoundTrip(req)
	}

	open := t.calls.enter()
	defer c.end()
	c.prepare()
	if !open {
		return c.refused(&admit.Refusal{Reason: admit.Closed}, 0)
	}

	for {
		var a attempt
		if refusal := c.wait(&a); refusal != nil {
			return c.refused(refusal, a.permit.Waited())
		}
		c.send(&a)
		resume, again := c.planRetry(&a)
		if !again {
			return c.result(&a)
		}
		if refusal := c.sleep(a.ended, resume); refusal != nil {
			return c.refused(refusal, time.Since(a.ended))
		}
	}
}

// bodyBuffer returns how much of a one-shot body is worth recording.
func (t *Transport) bodyBuffer() int64 {
	if t.cfg.Retry.MaxAttempts == 1 {
		return 0
	}
	return t.cfg.Retry.MaxBodyBuffer
}

// Close refuses new and waiting calls with [ErrClosed]; one that was waiting to
// be retried gets its last response, or [ErrOutcomeUnknown] if it is a write in
// doubt. Calls on the wire finish, and are not retried. Config.Store and
// Config.Base stay open. Close always returns nil, and may be called more than
// once.
func (t *Transport) Close() error {
	t.closeOnce.Do(func() {
		t.calls.shut()
		close(t.closed)
		if t.tiers != nil {
			t.tiers.stop()
		}
		t.shaper.Close()
		if t.tiers != nil {
			t.tiers.fetches.Wait()
		}
	})
	return nil
}

// Shutdown refuses new calls with [ErrClosed], waits until those under way have
// their responses, retries included, and then closes the Transport. If ctx ends
// first, it closes the Transport then and returns the context's error.
func (t *Transport) Shutdown(ctx context.Context) error {
	defer t.Close()
	t.calls.shut()
	select {
	case <-t.calls.drained:
	case <-ctx.Done():
	}
	if isDone(t.calls.drained) {
		return nil
	}
	return ctx.Err()
}

// CloseIdleConnections calls the method of that name on Config.Base, if it has
// one, so that [http.Client.CloseIdleConnections] works.
func (t *Transport) CloseIdleConnections() {
	if base, ok := t.cfg.Base.(interface{ CloseIdleConnections() }); ok {
		base.CloseIdleConnections()
	}
}

// A gate counts the calls under way, and can be shut to new ones.
type gate struct {
	once    sync.Once
	drained chan struct{} // closed once the gate is shut and the count is zero
	state   atomic.Int64  // the count, plus gateShut
}

const gateShut = 1 << 62

// enter reports whether the gate is open. Either way, leave must follow.
func (g *gate) enter() bool { return g.state.Add(1) < gateShut }

func (g *gate) leave() { g.check(g.state.Add(-1)) }

func (g *gate) shut() { g.check(g.state.Or(gateShut) | gateShut) }

func (g *gate) check(state int64) {
	if state == gateShut {
		g.once.Do(func() { close(g.drained) })
	}
}

func isDone(c <-chan struct{}) bool {
	select {
	case <-c:
		return true
	default:
		return false
	}
}
