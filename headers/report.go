// Package headers reads what an HTTP reply says about rate limits: whether the
// call was refused, how long to wait, and how much quota is left.
//
// It works from the words in a header's name and the shape of its value, so it
// needs no configuration and understands APIs that it has never heard of. It
// keeps no state, reads no clock and does no I/O.
package headers

import "time"

// A Report is what one reply says about rate limits. The zero Report says
// nothing.
type Report struct {
	// Throttled means that the server asks the caller to slow down. It says
	// nothing on whether a write was applied.
	Throttled bool

	// NotApplied means that the call was refused before it ran, by a
	// throttling 4xx or a lock conflict. It is never set for a 5xx.
	NotApplied bool

	// Permanent means that waiting won't help, as with a billing cap. It
	// implies Throttled.
	Permanent bool

	// Isolated means that the refusal concerns this one call or the object it
	// touches, not the caller's rate: retry it alone and hold nothing else.
	Isolated bool

	// RetryAfter is how long to wait before sending the call again; zero if
	// the server named no time, or one that has passed. When a throttled reply
	// states no wait but has a spent budget, it is exactly that budget's Reset.
	//
	// A lock conflict, 408, 409 or 5xx can state a wait without being
	// Throttled. The value is not capped, and may be centuries.
	RetryAfter time.Duration

	// Budgets holds at most 16 quotas, sorted by Name, Unit and Window. Those
	// equal in all three keep the order in which the server listed them.
	Budgets []Budget
}

// A Budget is one quota that the server counts calls against. Zero fields are
// "not stated"; none is negative.
type Budget struct {
	// Name is the server's own name for the quota ("core", "search"), or the
	// words that set its headers apart from others ("app" in X-App-Rate-Limit).
	// It is empty for a plain X-RateLimit trio, whatever its vendor prefix.
	Name string

	// Unit is what is counted: "requests", "tokens", "input-tokens",
	// "concurrent-requests" and so on. It is never empty.
	Unit string

	// Limit is the size of the quota, and Remaining what is left of it. Some
	// servers report a Remaining above the Limit.
	Limit, Remaining int64

	// HasRemaining tells a spent budget from one whose state is not given.
	HasRemaining bool

	// Reset is the time from this reply until the window closes or the bucket
	// is full again; servers don't say which. It is zero if that has passed.
	Reset time.Duration

	// Window is the period that Limit applies to.
	Window time.Duration
}
