package weir

import (
	"cmp"
	"context"
	"io"
	"net/http"
	"slices"
	"time"

	"github.com/weir/weir/headers"
	"github.com/weir/weir/internal/admit"
	"github.com/weir/weir/internal/resend"
	"github.com/weir/weir/shaper"
)

// An attempt is one trip through the base transport.
type attempt struct {
	resend.Attempt
	permit shaper.Permit
	err    error  // why there is no response
	reason Reason // the kind of err
	gaveUp Reason // why no retry follows, if one was wanted

	ended  time.Time
	cancel context.CancelFunc // ends its own context; nil if it has none
}

// took returns how long the attempt was out.
func (a *attempt) took() time.Duration { return a.ended.Sub(a.permit.Sent()) }

// send makes one attempt. A response becomes the call's last reply.
func (c *call) send(a *attempt) {
	c.exchange(a)
	if c.t.observer != nil {
		c.reportAttempt(EventAttempt, a, a.took())
	}
}

// exchange is the part of send that the shaper must hear the end of.
func (c *call) exchange(a *attempt) {
	outcome := admit.Outcome{Verdict: admit.Abandoned, FailedBefore: c.failed}
	defer c.settleUp(a, &outcome)

	c.attempts++
	if waited := a.permit.Waited(); waited > 0 {
		c.waited += waited
		c.reportWait(waited)
	}
	if !c.last.stored {
		c.last.drop() // the base may need its connection
	}

	c.transmit(a)
	c.sent, c.lastErr = c.sent || !a.Unsent, a.err
	if a.Resp != nil {
		c.last.drop()
		c.last = reply{resp: a.Resp, status: a.Resp.StatusCode}
		c.read(a)
	}
	outcome.Verdict, outcome.Report = a.verdict(), a.Report
}

// settleUp tells the shaper how the attempt ended, and ties what it still holds
// to the response's body. It also runs after a panic in the base or a hook.
func (c *call) settleUp(a *attempt, outcome *admit.Outcome) {
	if a.ended.IsZero() {
		a.ended = time.Now()
	}
	c.failed = c.failed || outcome.Verdict == admit.ServerError || outcome.Verdict == admit.Unreachable
	if a.permit.Leased() || a.cancel != nil {
		defer c.tie(a) // even if Done panics in a hook
	}
	a.permit.Done(a.ended, outcome)

	switch {
	case a.Unsent, a.Report.NotApplied && !a.Replayed:
		refund(&a.permit, c.ask.Costs)
	case a.Resp != nil && len(c.ask.Costs) > 0:
		c.last.bill = newBill(&a.permit, c.ask.Costs)
	}
}

// tie frees the attempt's slot and context when its response is done with.
func (c *call) tie(a *attempt) {
	h := &holdings{cancel: a.cancel, permit: a.permit}
	if a.Resp == nil || a.Resp.Body == http.NoBody {
		h.free()
		return
	}
	a.Resp.Body = h.guard(c.req.Context(), a.Resp)
}

// transmit hands the request to the base transport, copying it only if the
// attempt needs something of its own.
func (c *call) transmit(a *attempt) {
	ctx := c.req.Context()
	if ctx.Err() != nil {
		a.err, a.reason, a.Unsent, a.Hopeless = context.Cause(ctx), ReasonCanceled, true, true
		return
	}
	body, copied, err := c.body.Open()
	if err != nil {
		a.err, a.reason, a.Unsent, a.Hopeless = err, ReasonBadRequest, true, true
		return
	}

	var trace *resend.Trace
	// Whether it left matters only to a write, or to a cost that could be refunded.
	if !resend.Idempotent(c.req.Method) || len(c.ask.Costs) > 0 {
		ctx, trace = resend.Watch(ctx)
		copied = true
	}
	var timer *time.Timer
	if timeout := c.t.cfg.Retry.AttemptTimeout; timeout > 0 {
		ctx, a.cancel, timer = withHeaderTimeout(ctx, timeout)
		defer timer.Stop()
		copied = true
	}
	out := c.req
	if copied {
		out = c.outgoing(ctx, body)
	}

	resp, err := c.t.cfg.Base.RoundTrip(out)
	if timer != nil && !timer.Stop() {
		err = errAttemptTimeout // a response that raced the timer has lost its body
	}
	a.Replayed = trace.Replayed()
	if err != nil || resp == nil {
		if resp != nil && resp.Body != nil {
			resp.Body.Close()
		}
		c.diagnose(a, cmp.Or[error](err, errNoResponse), trace)
		return
	}
	if resp.Body == nil {
		resp.Body = http.NoBody
	}
	if resp.Request == nil || copied && resp.Request == out {
		resp.Request = c.req
	}
	a.Resp = resp
}

// withHeaderTimeout returns a context that ends after d unless the timer is
// stopped. A deadline could not be lifted for the response's body.
func withHeaderTimeout(parent context.Context, d time.Duration) (context.Context, context.CancelFunc, *time.Timer) {
	ctx, cancel := context.WithCancelCause(parent)
	return ctx, func() { cancel(nil) }, time.AfterFunc(d, func() { cancel(errAttemptTimeout) })
}

func (c *call) outgoing(ctx context.Context, body io.ReadCloser) *http.Request {
	out := c.req.WithContext(ctx)
	out.Body = body
	if c.idempotencyKey != "" && !resend.Idempotent(out.Method) {
		out.Header = out.Header.Clone()
		out.Header.Set(c.t.cfg.Retry.GenerateIdempotencyHeader, c.idempotencyKey)
	}
	return out
}

// diagnose works out whose fault it is that the attempt got no reply.
func (c *call) diagnose(a *attempt, err error, trace *resend.Trace) {
	a.err, a.Unsent = err, trace.Unsent()
	switch {
	case c.contextErr() != nil:
		a.reason, a.Hopeless = ReasonCanceled, true
	case err == errAttemptTimeout: //nolint:errorlint // ours, not a nested Transport's
		a.reason = ReasonAttemptTimeout
	case c.body.Failed():
		a.reason, a.Hopeless = ReasonBadRequest, true
	case resend.Malformed(c.req) && !trace.Wrote():
		// Another base might have made sense of it, and sent it.
		_, standard := c.t.cfg.Base.(*http.Transport)
		a.reason, a.Hopeless, a.Unsent = ReasonBadRequest, true, a.Unsent || standard
	default:
		a.reason, a.Hopeless = ReasonTransport, resend.IsTLS(err)
	}
}

// contextErr returns why the caller has stopped waiting, or nil. A Client's
// Timeout can close Request.Cancel a moment before the context ends.
func (c *call) contextErr() error {
	ctx := c.req.Context()
	if err := ctx.Err(); err != nil {
		return err
	}
	if deadline, ok := ctx.Deadline(); ok && time.Until(deadline) <= 0 {
		return context.DeadlineExceeded
	}
	if isDone(c.req.Cancel) { //nolint:staticcheck // deprecated, but net/http still obeys it
		return context.Canceled
	}
	return nil
}

// read works out what the attempt's response says about rate limits.
func (c *call) read(a *attempt) {
	var prefix []byte
	switch a.Resp.StatusCode {
	case http.StatusBadRequest, http.StatusForbidden, http.StatusTooManyRequests:
		prefix = peek(c.req.Context(), a.Resp)
	}
	a.ended = c.t.clock.now()
	a.Report = headers.Parse(a.Resp, prefix, a.ended)
	if classify := c.t.cfg.Classify; classify != nil {
		a.Report = tidy(classify(a.Resp, prefix, a.Report))
	}
	// An upgraded connection belongs to the caller, whatever was said of it.
	a.Hopeless = a.Resp.StatusCode == http.StatusSwitchingProtocols
}

// tidy makes a caller's Report keep the promises that those of Parse keep.
func tidy(r headers.Report) headers.Report {
	const maxBudgets = 16
	r.Throttled = r.Throttled || r.Permanent
	r.RetryAfter = max(r.RetryAfter, 0)
	r.Budgets = slices.Clone(r.Budgets[:min(len(r.Budgets), maxBudgets)])
	for i := range r.Budgets {
		b := &r.Budgets[i]
		b.Unit = cmp.Or(b.Unit, "requests")
		b.Limit, b.Remaining = max(b.Limit, 0), max(b.Remaining, 0)
		b.Reset, b.Window = max(b.Reset, 0), max(b.Window, 0)
	}
	return r
}

// verdict returns what the attempt says about the downstream's health.
func (a *attempt) verdict() admit.Verdict {
	if a.Resp == nil {
		if a.reason == ReasonCanceled || a.reason == ReasonBadRequest {
			return admit.Abandoned
		}
		return admit.Unreachable
	}
	switch status := a.Resp.StatusCode; status {
	case http.StatusNotImplemented, http.StatusHTTPVersionNotSupported, http.StatusVariantAlsoNegotiates,
		http.StatusNotExtended, http.StatusNetworkAuthenticationRequired:
		return admit.Answered // a healthy server's view of this request
	default:
		if status == http.StatusRequestTimeout || status/100 == 5 {
			return admit.ServerError
		}
		return admit.Answered
	}
}

func (c *call) reportWait(d time.Duration) {
	if c.t.observer != nil {
		c.emit(&Event{Kind: EventWait, Duration: d})
	}
}

func (c *call) reportAttempt(kind EventKind, a *attempt, d time.Duration) {
	if c.t.observer == nil {
		return
	}
	e := Event{
		Kind:       kind,
		Duration:   d,
		RetryAfter: a.Report.RetryAfter,
		Throttle:   throttleOf(&a.Report),
		Reason:     cmp.Or(a.gaveUp, a.reason),
	}
	if a.Resp != nil {
		e.Status = a.Resp.StatusCode
	} else {
		e.Err = c.failure(a.reason, a.err)
	}
	c.emit(&e)
}
