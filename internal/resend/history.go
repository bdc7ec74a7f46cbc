// Package resend decides whether a call may be sent again, and keeps what that
// takes: what its attempts may have done, its body, and the retry budget.
package resend

import (
	"net/http"
	"strings"

	"github.com/weir/weir/headers"
)

// An Attempt is what came of sending a request once.
type Attempt struct {
	Resp   *http.Response // nil if there was no reply
	Report headers.Report

	Unsent   bool // it provably never left
	Hopeless bool // it failed in a way that would only recur
	Replayed bool // the base transport wrote it more than once
}

// Advice is what to do after an attempt.
type Advice uint8

// The kinds of advice.
const (
	Finish       Advice = iota // another attempt would not help
	Unsafe                     // it might, but could apply a write twice
	Retry                      // send it again
	RetryOnSpare               // send it again if the budget allows
)

// A doubt is a reason to think that the server may have applied a call.
type doubt uint8

const (
	certain doubt = iota // it has not
	busy                 // it said only that it was busy, which leaves the matter open
	open                 // it failed, or never answered
)

// A History is what a call's attempts so far may have done. Doubt only grows:
// no later refusal says anything about an earlier attempt. The zero History is
// that of an idempotent call with no key.
type History struct {
	write      bool
	keyed      bool
	once       bool // neither its method nor a key makes a second copy harmless
	doubt      doubt
	misleading bool // the last attempt's result would hide the doubt
}

// NewHistory returns the History of a call that has not been sent.
func NewHistory(method string, keyed bool) History {
	write := !Idempotent(method)
	return History{write: write, keyed: keyed, once: write && !keyed}
}

// FollowWrite notes that the call continues, by a redirect, a write that may
// have been applied.
func (h *History) FollowWrite() { h.write, h.doubt = true, open }

// Write reports whether applying the call twice, or unnoticed, would do harm.
func (h *History) Write() bool { return h.write }

// InDoubt reports whether the call is a write that may have been applied.
func (h *History) InDoubt() bool { return h.write && h.doubt != certain }

// Misleading reports whether the last attempt's result would read as "not
// applied" although the call is in doubt.
func (h *History) Misleading() bool { return h.write && h.misleading }

// Record adds an attempt and says what should follow it.
func (h *History) Record(a *Attempt) Advice {
	if a.Replayed {
		h.doubt = open
	}
	advice := h.judge(a)
	switch {
	case advice == Finish, a.Hopeless, a.Report.Permanent, forbidsRetry(a.Resp):
		return Finish
	case h.doubt != certain && h.once:
		return Unsafe
	}
	return advice
}

func (h *History) judge(a *Attempt) Advice {
	if a.Resp == nil {
		if !a.Unsent {
			h.doubt = open
		}
		h.misleading = h.doubt != certain
		return RetryOnSpare
	}

	status, earlier := a.Resp.StatusCode, h.doubt
	h.misleading = earlier != certain
	switch {
	case a.Report.NotApplied:
		return Retry
	case status == http.StatusConflict && h.keyed && earlier != certain:
		// The server is still running the earlier attempt under this key.
		return Retry
	case a.Report.Throttled && !transient(status):
		h.doubt = max(earlier, busy)
		return RetryOnSpare
	case a.Report.Throttled, status == http.StatusRequestTimeout:
		// Such a reply admits its own doubt, but after a graver one "busy"
		// would pass for the whole story.
		h.misleading, h.doubt = earlier == open, max(earlier, busy)
		return RetryOnSpare
	case transient(status):
		h.misleading, h.doubt = false, open
		return RetryOnSpare
	case status == http.StatusUnauthorized, status == http.StatusForbidden, status == http.StatusProxyAuthRequired:
		// Credentials are checked before the key is looked up, and may have
		// expired since the earlier attempt.
		return Finish
	}
	h.misleading = false
	return Finish
}

const statusOverloaded = 529

func transient(status int) bool {
	switch status {
	case http.StatusRequestTimeout, http.StatusInternalServerError, http.StatusBadGateway,
		http.StatusServiceUnavailable, http.StatusGatewayTimeout, statusOverloaded:
		return true
	}
	return false
}

func forbidsRetry(resp *http.Response) bool {
	if resp == nil {
		return false
	}
	for name, values := range resp.Header {
		if strings.EqualFold(name, "Stripe-Should-Retry") || strings.EqualFold(name, "X-Should-Retry") {
			if len(values) > 0 && strings.EqualFold(strings.TrimSpace(values[0]), "false") {
				return true
			}
		}
	}
	return false
}

// Idempotent reports whether a request with this method may be applied twice
// (RFC 9110, section 9.2.2). An unknown method may not.
func Idempotent(method string) bool {
	switch method {
	case "", http.MethodGet, http.MethodHead, http.MethodOptions, http.MethodTrace,
		http.MethodPut, http.MethodDelete, "QUERY":
		return true
	}
	return false
}
