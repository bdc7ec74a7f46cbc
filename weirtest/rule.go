package weirtest

import (
	"cmp"
	"fmt"
	"strconv"
	"time"
)

// An Algorithm is the way a [Rule] counts calls. Each has its own idea of the
// "reset" that most dialects report.
type Algorithm int

const (
	// FixedWindow allows Limit calls in each window of the server's clock. It
	// resets when the window ends.
	FixedWindow Algorithm = iota
	// SlidingLog allows Limit calls in any span of one Window. It resets when
	// the oldest call leaves that span.
	SlidingLog
	// SlidingCounter is FixedWindow, but also counts the previous window's
	// calls, with a weight that falls from 1 to 0 over the current one. It
	// resets when the current window ends.
	SlidingCounter
	// TokenBucket holds Burst tokens, starts full and gains Limit in each
	// Window. It resets when it is full again.
	TokenBucket
	// LeakyBucket wants calls Window/Limit apart and lets them run Burst calls
	// ahead of that, like nginx's limit_req with nodelay. It resets when it
	// has drained.
	LeakyBucket
)

const (
	maxCalls  = 1_000_000_000_000
	maxWindow = 366 * 24 * time.Hour
)

// A Rule is one limit that an [API] enforces. Only Limit is required:
// Rule{Limit: 10} allows ten calls in each second and does not say so.
type Rule struct {
	// Limit is the number of calls allowed per Window, from 1 to 1e12.
	Limit int64

	// Window is at most 366 days. Zero means one second.
	Window time.Duration

	// Algorithm is how calls are counted. The zero value is FixedWindow.
	Algorithm Algorithm

	// Dialect is what replies say about this rule. The zero value is Bare.
	Dialect Dialect

	// Burst is the size of a TokenBucket, where zero means Limit. For a
	// LeakyBucket it is nginx's burst: Burst+1 calls may come at once.
	Burst int64

	// Phase shifts a FixedWindow or SlidingCounter: windows begin this long
	// after each multiple of Window since the Unix epoch.
	Phase time.Duration
}

func (r Rule) validate() error {
	switch {
	case r.Limit < 1 || r.Limit > maxCalls:
		return fmt.Errorf("field Limit is %d; it must be from 1 to 1e12", r.Limit)
	case r.Window < 0 || r.Window > maxWindow:
		return fmt.Errorf("field Window is %v; it must be from 0 to 366 days", r.Window)
	case r.Algorithm < FixedWindow || r.Algorithm > LeakyBucket:
		return fmt.Errorf("field Algorithm is %d, which is none of this package's constants", r.Algorithm)
	case r.Dialect < Bare || r.Dialect > IETF:
		return fmt.Errorf("field Dialect is %d, which is none of this package's constants", r.Dialect)
	case r.Burst < 0 || r.Burst > maxCalls:
		return fmt.Errorf("field Burst is %d; it must be from 0 to 1e12", r.Burst)
	case r.Burst != 0 && r.Algorithm != TokenBucket && r.Algorithm != LeakyBucket:
		return fmt.Errorf("field Burst is %d, but only a TokenBucket or LeakyBucket has one", r.Burst)
	case r.Phase != 0 && r.Algorithm != FixedWindow && r.Algorithm != SlidingCounter:
		return fmt.Errorf("field Phase is %v, but only a FixedWindow or SlidingCounter has one", r.Phase)
	case r.Dialect == IETF && r.Window%time.Second != 0:
		return fmt.Errorf("field Window is %v, but the IETF fields can state only whole seconds", r.Window)
	}
	return nil
}

// A liveRule is a Rule and the calls counted against it.
type liveRule struct {
	Rule
	limiter
	name string // quoted, as in the IETF fields

	// Header values that change only with the limit.
	limitText, policyText string
}

func newLiveRule(index int, r Rule) liveRule {
	r.Window = cmp.Or(r.Window, time.Second)
	live := liveRule{Rule: r, name: fmt.Sprintf(`"rule%d"`, index)}
	window, phase := int64(r.Window), int64(r.Phase%r.Window)
	switch r.Algorithm {
	case FixedWindow:
		live.limiter = &fixedWindow{window: window, phase: phase}
	case SlidingCounter:
		live.limiter = &slidingCounter{fixedWindow: fixedWindow{window: window, phase: phase}}
	case SlidingLog:
		live.limiter = &slidingLog{window: window}
	case TokenBucket:
		live.limiter = newBucket(window, r.Limit, r.Burst)
	case LeakyBucket:
		// Room in a leaky bucket and tokens in a token bucket are one quantity.
		live.limiter = newBucket(window, r.Limit, r.Burst+1)
	}
	live.setLimit(r.Limit)
	return live
}

func (r *liveRule) setLimit(limit int64) {
	r.Limit = limit
	r.resize(limit)
	r.limitText = strconv.FormatInt(limit, 10)
	r.policyText = fmt.Sprintf("%s;q=%d;w=%d", r.name, limit, r.Window/time.Second)
}
