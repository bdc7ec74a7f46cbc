package headers

import (
	"net/http"
	"time"
)

// Statuses that net/http has no name for.
const (
	statusEnhanceYourCalm = 420
	statusOverloaded      = 529
)

// Parse reports what resp says about rate limits. It never reads resp.Body:
// bodyPrefix is the start of the body, or nil, and matters only on a 400, 403
// or 429. Absolute times are measured against the reply's Date header, or
// against now if it has none.
//
// What is malformed or too long counts as not stated. A reply from a cache has
// no budgets, and gives the zero Report unless it is itself a refusal.
//
// Header keys need not be canonical, and resp.Header and resp.Request may be
// nil. Parse changes none of its arguments and is safe for concurrent use.
func Parse(resp *http.Response, bodyPrefix []byte, now time.Time) Report {
	if resp == nil {
		return Report{}
	}
	var s selection
	s.scan(resp.Header)
	if s.n == 0 && resp.StatusCode < 400 {
		return Report{}
	}
	return s.report(resp.StatusCode, bodyPrefix, now)
}

// report is apart from Parse so that replies with nothing to say don't pay for
// its large stack frame.
func (s *selection) report(status int, bodyPrefix []byte, now time.Time) Report {
	var r reply
	r.clock = clock{now: now, date: s.date}
	for _, f := range s.fields[:s.n] {
		r.read(f)
	}
	r.ledger.settle()

	body := readBody(status, bodyPrefix, &r.clock)
	rep := r.judge(status, body)
	if s.cached || r.replayed(rep.Throttled) {
		if !rep.Throttled && !rep.NotApplied {
			return Report{}
		}
	} else {
		rep.Budgets = r.ledger.budgets()
	}
	rep.RetryAfter = r.retryAfter(status, rep, body)
	return rep
}

// A reply gathers what the headers of one response say.
type reply struct {
	clock  clock
	ledger ledger

	wait, waitMillis wait // Retry-After, and its finer twin
	noRetry          bool // the server forbids another attempt
	isolated         bool // a refusal would not be about the caller's rate
}

// A wait is a delay that may be unstated, which is not the same as zero.
type wait struct {
	d      time.Duration
	stated bool
}

func (w *wait) atLeast(d time.Duration) { *w = wait{max(w.d, d), true} }

// judge decides what kind of refusal the reply is, if any.
func (r *reply) judge(status int, body bodyFacts) Report {
	if status == http.StatusTooManyRequests && body.verdict == locked {
		return Report{NotApplied: true, Isolated: true}
	}
	throttled := body.verdict == slowDown || body.verdict == capped
	switch status {
	case http.StatusTooManyRequests, statusOverloaded:
		throttled = true
	case http.StatusServiceUnavailable:
		throttled = r.wait.stated || r.waitMillis.stated
	case http.StatusForbidden, http.StatusTeapot, statusEnhanceYourCalm:
		// A wait of zero is no evidence: some servers put it on every reply.
		throttled = throttled || r.wait.d > 0 || r.waitMillis.d > 0 || r.ledger.anySpent()
	}
	if !throttled {
		return Report{}
	}
	return Report{
		Throttled:  true,
		NotApplied: status < 500,
		Permanent:  r.noRetry || body.verdict == capped,
		Isolated:   r.isolated,
	}
}

// retryAfter picks the most exact of the waits that the reply states or implies.
func (r *reply) retryAfter(status int, rep Report, body bodyFacts) time.Duration {
	failed := status >= 500 || status == http.StatusRequestTimeout || status == http.StatusConflict
	if !rep.Throttled && !rep.NotApplied && !failed {
		return 0 // on a 202 or a redirect, Retry-After times the next step
	}
	for _, w := range []wait{r.waitMillis, r.wait, body.wait} {
		if w.stated {
			return w.d
		}
	}
	if !rep.Throttled {
		return 0
	}
	if d := untilRefill(rep.Budgets); d > 0 {
		return d
	}
	return body.customary
}

// untilRefill returns the latest reset among the spent budgets. If none is
// known to be spent, the culprit may be one that doesn't say what remains, and
// the earliest of those resets is the cheapest guess.
func untilRefill(budgets []Budget) time.Duration {
	var spent wait
	var guess time.Duration
	for _, b := range budgets {
		switch {
		case b.HasRemaining && b.Remaining == 0:
			spent.atLeast(b.Reset)
		case !b.HasRemaining && b.Reset > 0 && (guess == 0 || b.Reset < guess):
			guess = b.Reset
		}
	}
	if spent.stated {
		return spent.d
	}
	return guess
}

// One reply cannot tell an unmarked cache from a slow server clock, so how old
// a Date must be depends on what a wrong guess costs.
const (
	// No clock is this slow, even one set to the wrong time zone.
	staleAlways = 24 * time.Hour
	// A replayed "0 remaining" stalls live calls at every cache hit, whereas
	// missing a live one risks a single refusal.
	staleIfSpent = 15 * time.Minute
	// The same, where the reset is a time between Date and now.
	staleIfPast = 45 * time.Second
)

// replayed reports whether the reply has an old Date and a reset that has come
// and gone since.
func (r *reply) replayed(throttled bool) bool {
	for i := range r.ledger.n {
		d := &r.ledger.drafts[i]
		stale := staleAlways
		switch {
		case d.has&anyReset == 0:
			continue
		case d.spent() && !throttled && d.absolute && d.reset > 0:
			stale = staleIfPast
		case d.spent() && !throttled:
			stale = staleIfSpent
		case !d.absolute:
			continue // not worth parsing Date for
		}
		if age := r.clock.age(); age > stale && age > d.reset {
			return true
		}
	}
	return false
}
