package weir

import (
	"cmp"
	"context"
	"net/http"
	"time"

	"github.com/weir/weir/internal/admit"
	"github.com/weir/weir/internal/resend"
)

// A call is the state of one RoundTrip. It lives on that goroutine's stack, so
// nothing may keep a pointer to it.
type call struct {
	t     *Transport
	req   *http.Request
	route *route
	tier  *tier // nil until the first wait, and without Config.PartitionLimits

	ask            admit.Call // what the shaper is asked for each attempt
	maxWait        time.Duration
	body           resend.Body
	history        resend.History
	idempotencyKey string // if we generated one, here or before a redirect

	attempts int
	waited   time.Duration
	sent     bool  // an attempt may have reached the server
	failed   bool  // the breaker has been told of a failure
	lastErr  error // why the latest attempt got no reply, if it got none

	// last is the latest reply. Its response is nil if there is none to return.
	last reply
}

// A reply is a response that the call owns until it is returned or dropped.
type reply struct {
	resp   *http.Response
	status int   // outlives resp
	bill   *bill // nil if there is nothing to settle
	stored bool  // it is in memory, and holds no connection
}

func (r *reply) drop() {
	if r.resp != nil {
		r.resp.Body.Close()
		r.resp = nil
	}
}

// prepare works out what holds for all of the call's attempts.
func (c *call) prepare() {
	if c.req.Header == nil {
		c.req = withHeader(c.req)
	}
	cfg, req := &c.t.cfg, c.req
	opts := optionsOf(req.Context())
	c.ask.Key, c.ask.Route = cfg.Key(req), c.route.limited
	c.ask.Method, c.ask.Path = cmp.Or(req.Method, http.MethodGet), req.URL.Path
	c.ask.Priority, c.ask.Tenant = c.route.priority, opts.tenant
	c.ask.Costs = mergeCosts(c.route.costs, opts.costs)
	if cfg.Partition != nil {
		c.ask.Partition = cfg.Partition(req)
	}
	if opts.hasPriority {
		c.ask.Priority = opts.priority
	}
	if !opts.noWait {
		c.maxWait = cfg.MaxWait
	}
	// The zero History is that of a plain GET.
	if c.ask.Method != http.MethodGet || req.Response != nil {
		c.beginHistory()
	}
}

// withHeader repairs a copy of a request that has no Header, as an http.Client
// would. net/http's error for one could not be told from a lost reply.
func withHeader(req *http.Request) *http.Request {
	req = req.WithContext(req.Context())
	req.Header = make(http.Header)
	return req
}

// beginHistory works out how safe the call is to repeat, and readies a write.
func (c *call) beginHistory() {
	req, method := c.req, c.ask.Method
	keyed := c.t.keyHeaders.In(req.Header)
	// A redirected write is the same write, so it keeps its key.
	inherited := Info(req.Response).IdempotencyKey
	switch {
	case resend.Idempotent(method):
		c.idempotencyKey = inherited // to be reported, not sent
	case keyed:
	case c.t.cfg.Retry.GenerateIdempotencyHeader != "" && (method == http.MethodPost || method == http.MethodPatch):
		c.idempotencyKey, keyed = cmp.Or(inherited, resend.NewKey()), true
	default:
		c.req = resend.HideBlankKey(req)
	}
	c.history = resend.NewHistory(method, keyed)
	if req.Response != nil {
		c.sent = true
		if followsWrite(req.Response) {
			c.history.FollowWrite()
		}
	}
	if c.history.Write() {
		c.req = beforeClientTimeout(c.req)
	}
}

// beforeClientTimeout makes req run out of time just before an http.Client's
// Timeout would. Once that has passed, the Client keeps only the text of our
// error, and ErrOutcomeUnknown would no longer match.
func beforeClientTimeout(req *http.Request) *http.Request {
	deadline, ok := req.Context().Deadline()
	if !ok || req.Cancel == nil { //nolint:staticcheck // deprecated, but a Timeout sets it
		return req
	}
	lead := min(time.Until(deadline)/10, 50*time.Millisecond)
	ctx, cancel := context.WithDeadline(req.Context(), deadline.Add(-lead))
	_ = cancel // the Client ends the parent when the body is closed
	return req.WithContext(ctx)
}

// followsWrite reports whether a write may have been applied on the way to this
// redirect. Only a 307 or 308 says that the request it answers was not.
func followsWrite(redirect *http.Response) bool {
	for ; redirect != nil && redirect.Request != nil; redirect = redirect.Request.Response {
		if r := recordOf(redirect); r != nil && r.inDoubt {
			return true
		}
		moved := redirect.StatusCode == http.StatusTemporaryRedirect || redirect.StatusCode == http.StatusPermanentRedirect
		if !moved && !resend.Idempotent(redirect.Request.Method) {
			return true
		}
	}
	return false
}

// end lets go of all that the call still owns, also after a panic.
func (c *call) end() {
	defer c.t.calls.leave()
	if c.tier != nil {
		c.t.tiers.release(c.tier)
	}
	c.last.drop()
	c.body.Close()
}

// wait queues for a's permit.
func (c *call) wait(a *attempt) *admit.Refusal {
	ctx := c.req.Context()
	if c.t.tiers != nil {
		if refusal := c.lookUpTier(ctx); refusal != nil {
			return refusal
		}
	}
	c.ask.MaxWait = c.waitLeft()
	return c.t.shaper.Wait(ctx, &c.ask, &a.permit)
}

func (c *call) lookUpTier(ctx context.Context) *admit.Refusal {
	if ctx.Err() != nil {
		return &admit.Refusal{Reason: admit.Canceled}
	}
	if c.tier == nil {
		var refusal *admit.Refusal
		if c.tier, refusal = c.t.tiers.acquire(tierID{c.ask.Key, c.ask.Partition}); refusal != nil {
			return refusal
		}
	}
	if !isDone(c.tier.first) {
		start := time.Now()
		refusal := c.t.tiers.await(ctx, c.tier, c.waitLeft())
		if c.waited += time.Since(start); refusal != nil {
			return refusal
		}
	}
	c.ask.PartitionLimits = c.tier.current()
	return nil
}

// waitLeft returns how much longer the call may wait; negative means no bound.
func (c *call) waitLeft() time.Duration {
	if c.maxWait < 0 {
		return c.maxWait
	}
	return max(c.maxWait-c.waited, 0)
}

// planRetry decides whether another attempt follows a, and when. If one does,
// it first frees what it can of a's connection.
func (c *call) planRetry(a *attempt) (resume time.Time, again bool) {
	advice := c.history.Record(&a.Attempt)
	if advice == resend.Finish {
		if a.Resp != nil && a.Resp.StatusCode < http.StatusBadRequest {
			c.t.budget.Earn(c.ask.Key, a.ended)
		}
		return time.Time{}, false
	}

	delay := a.Report.RetryAfter
	// The shaper spreads out the calls that a stated hold kept back. Any others
	// need jitter, or they would all return at once.
	if delay == 0 || !a.Report.Throttled || a.Report.Isolated {
		delay = max(delay, c.t.cfg.Retry.Backoff(c.attempts))
	}
	if a.gaveUp = c.obstacle(a, advice, delay); a.gaveUp != "" {
		c.reportAttempt(EventGiveUp, a, 0)
		return time.Time{}, false
	}
	c.reportAttempt(EventRetry, a, delay)
	return a.ended.Add(delay), true
}

// obstacle returns what rules out a retry after delay, or "" once it has made
// ready for one.
func (c *call) obstacle(a *attempt, advice resend.Advice, delay time.Duration) Reason {
	cfg := &c.t.cfg
	switch {
	case advice == resend.Unsafe:
		return ReasonUnsafe
	case c.attempts >= cfg.Retry.MaxAttempts:
		return ReasonMaxAttempts
	case !c.canWait(a, delay):
		return ReasonWaitTooLong
	case isDone(c.t.closed):
		return ReasonClosed
	}
	// Rewinding can break the connection, so the reply is read first.
	if a.Resp != nil {
		c.last.stored = store(c.req.Context(), a.Resp)
	}
	switch {
	case !c.body.Rewind():
		return ReasonUnreplayable
	case advice == resend.RetryOnSpare && !c.t.budget.Spend(c.ask.Key, a.ended):
		return ReasonRetryBudget
	}
	if a.permit.Leased() && !c.last.stored {
		c.last.drop() // or the retry could wait for its own slot
	}
	return ""
}

// canWait reports whether the call has the time for a retry after delay.
func (c *call) canWait(a *attempt, delay time.Duration) bool {
	if most := c.waitLeft(); most == 0 || most > 0 && delay > most || a.Report.RetryAfter > c.t.cfg.MaxHold {
		return false
	}
	deadline, ok := c.req.Context().Deadline()
	if !ok {
		return true
	}
	left := deadline.Sub(a.ended)
	if c.history.Write() && !c.history.InDoubt() {
		// A retry that is cut off on the wire would turn "not applied" into a
		// doubt, so the server needs time to answer. Its latency may be that of
		// far slower calls, and takes at most half of what is left.
		latency := a.permit.Latency()
		if a.Resp != nil {
			latency = max(latency, a.took())
		}
		left -= min(latency, left/2)
	}
	return delay < left
}

// sleep waits out the time between two attempts.
func (c *call) sleep(from, until time.Time) *admit.Refusal {
	timer := time.NewTimer(time.Until(until))
	defer timer.Stop()
	select {
	case <-timer.C:
		c.waited += until.Sub(from)
		return nil
	case <-c.req.Context().Done():
		return &admit.Refusal{Reason: admit.Canceled}
	case <-c.t.closed:
		return &admit.Refusal{Reason: admit.Closed}
	}
}

// emit reports an event about the call. The Transport must have an observer.
func (c *call) emit(e *Event) {
	e.Key, e.Route, e.Priority = c.ask.Key, c.route.pattern, c.ask.Priority
	e.Attempt = cmp.Or(e.Attempt, c.attempts)
	c.t.observer.emit(c.req.Context(), e)
}
