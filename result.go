package weir

import (
	"cmp"
	"context"
	"errors"
	"net/http"
	"time"

	"github.com/weir/weir/internal/admit"
)

// result ends a call after its last attempt.
func (c *call) result(a *attempt) (*http.Response, error) {
	switch {
	case c.history.Misleading() && a.Resp != nil:
		e := c.newError(a.gaveUp)
		e.detail, e.RetryAfter = "an earlier attempt may have been applied", a.Report.RetryAfter
		return nil, c.unknown(e)
	case c.history.Misleading():
		return nil, c.unknown(c.failure(a.reason, a.err))
	case a.Resp != nil, c.last.resp != nil && a.reason != ReasonCanceled:
		return c.deliver(false), nil
	}
	return nil, c.failure(a.reason, a.err)
}

// refused ends a call whose next attempt was not let out, after it had waited.
func (c *call) refused(refusal *admit.Refusal, waited time.Duration) (*http.Response, error) {
	e := c.refusalError(refusal, waited)
	c.waited += waited
	if c.t.observer != nil {
		reported := *e // e may yet change
		c.emit(&Event{
			Kind: EventRefusal, Attempt: c.attempts + 1,
			Duration: waited, RetryAfter: e.RetryAfter, Reason: e.reason, Err: &reported,
		})
	}

	ctxErr := c.req.Context().Err()
	switch {
	case c.history.InDoubt():
		if e.sentinel != nil {
			e.detail = "an earlier attempt may have been applied, and the next was refused (" + string(e.reason) + ")"
		}
		return nil, c.unknown(e)
	case c.last.resp != nil && (ctxErr == nil || c.last.stored && !errors.Is(ctxErr, context.Canceled)):
		return c.deliver(false), nil
	case c.t.cfg.Fallback != nil && ctxErr == nil && e.sentinel != nil:
		if resp := c.t.cfg.Fallback(c.req, e); resp != nil {
			c.last = reply{resp: completed(resp)}
			return c.deliver(true), nil
		}
	}
	return nil, e
}

func (c *call) refusalError(refusal *admit.Refusal, waited time.Duration) *Error {
	ctx := c.req.Context()
	reason, sentinel := explain(refusal.Reason)
	if sentinel == nil {
		return c.failure(reason, cmp.Or(context.Cause(ctx), c.contextErr(), context.Canceled))
	}
	e := c.newError(reason)
	e.sentinel, e.detail, e.cause, e.RetryAfter = sentinel, refusal.Detail, refusal.Cause, refusal.RetryAfter
	switch {
	case e.cause != nil && e.detail == "":
		e.detail = describe(e.cause)
	case e.cause == nil && c.lastErr != nil:
		e.cause = c.lastErr
	}
	if deadline, ok := ctx.Deadline(); ok && refusal.Reason == admit.WaitTooLong {
		if left := c.waitLeft(); left < 0 || time.Until(deadline) <= left-waited {
			e.ctxErr = context.DeadlineExceeded
		}
	}
	return e
}

// completed returns a copy of a Fallback's response, which may be shared, with
// the fields that callers take for granted.
func completed(from *http.Response) *http.Response {
	resp := *from
	resp.Request = nil
	if resp.Body == nil {
		resp.Body = http.NoBody
	}
	if resp.Header == nil {
		resp.Header = make(http.Header)
	}
	return &resp
}

// deliver hands the last reply to the caller. A call with nothing to tell
// leaves it untouched.
func (c *call) deliver(fallback bool) *http.Response {
	resp := c.last.resp
	c.last.resp = nil
	info := CallInfo{Attempts: c.attempts, Waited: c.waited, IdempotencyKey: c.idempotencyKey, Fallback: fallback}
	if inDoubt := c.history.InDoubt(); info != (CallInfo{Attempts: 1}) || c.last.bill != nil || inDoubt {
		attach(resp, c.req, &record{info: info, bill: c.last.bill, inDoubt: inDoubt})
	}
	return resp
}

func (c *call) newError(reason Reason) *Error {
	return &Error{
		Key:            c.ask.Key,
		Sent:           c.sent,
		Attempts:       c.attempts,
		Status:         c.last.status,
		IdempotencyKey: c.idempotencyKey,
		reason:         reason,
	}
}

// failure returns the error of a call that cause has ended.
func (c *call) failure(reason Reason, cause error) *Error {
	e := c.newError(reason)
	e.cause = cause
	if reason == ReasonCanceled {
		e.ctxErr = c.contextErr()
	}
	e.detail = describe(cmp.Or(e.ctxErr, cause))
	if reason == ReasonBadRequest && e.Attempts > 0 {
		e.detail = "the request is malformed, or its body failed (unwrap for the cause)"
	}
	return e
}

// unknown turns e into an unknown outcome. It stops matching any refusal's
// sentinel, which callers take to mean that no write was applied.
func (c *call) unknown(e *Error) *Error {
	e.sentinel = ErrOutcomeUnknown
	if c.t.observer != nil {
		c.emit(&Event{Kind: EventOutcomeUnknown, Status: e.Status, Reason: e.reason, Err: e})
	}
	return e
}
