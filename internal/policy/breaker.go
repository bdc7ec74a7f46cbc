package policy

import (
	"math/bits"

	"github.com/weir/weir/internal/store"
)

// A Circuit is closed when zero, open before Until, and half-open from then
// until a probe is answered.
type Circuit struct {
	Until    Micros `json:"until"`
	Cooldown Micros `json:"cooldown"`
}

// Trip opens the circuit for first, or for twice as long as the last time.
func (c *Circuit) Trip(now, first, longest Micros) {
	c.Cooldown = max(first, min(2*c.Cooldown, longest))
	c.Until = now + c.Cooldown
}

// Health remembers how the last 64 calls ended. It goes by count rather than
// by time, so that a long healthy spell cannot outvote an outage.
type Health struct {
	failed, answered uint64 // newest in the lowest bit; answered: failures that the server itself reported
	calls            int

	minute  Micros // when the current minute began
	current int    // calls in it
}

// Succeeded records a call that ended well. If an earlier attempt of it was
// recorded as a failure, it takes that one's place.
func (h *Health) Succeeded(now Micros, failedBefore bool) {
	if !failedBefore || h.failed == 0 {
		h.record(now)
		return
	}
	h.failed &= h.failed - 1
	h.answered &= h.failed
}

// Failed records a call's first failure.
func (h *Health) Failed(now Micros, answered bool) {
	h.record(now)
	h.failed |= 1
	if answered {
		h.answered |= 1
	}
}

// fewCalls is how much history a key with sparse traffic keeps.
const fewCalls = 16

func (h *Health) record(now Micros) {
	if now-h.minute > store.Minute {
		h.calls = min(h.calls, max(h.current, fewCalls))
		h.minute, h.current = now, 0
	}
	h.current++
	h.calls = min(h.calls+1, 64)
	keep := ^uint64(0) >> (64 - h.calls)
	h.failed, h.answered = h.failed<<1&keep, h.answered<<1&keep
}

// Failing reports whether at least ratio of at least minCalls calls failed, or
// all of the last minCalls, and whether the server's own answers are enough to
// say so.
func (h *Health) Failing(ratio float64, minCalls int) (failing, answered bool) {
	if h.calls < minCalls {
		return false, false
	}
	enough := func(failures uint64) bool {
		return float64(bits.OnesCount64(failures)) >= ratio*float64(h.calls) || bits.TrailingZeros64(^failures) >= minCalls
	}
	return enough(h.failed), enough(h.answered)
}

// Backoff counts rounds of refusal. All the calls that were out when one was
// refused belong to one round, so a burst of refusals has a single effect.
type Backoff struct {
	Round    int64   `json:"round"`
	Strikes  int     `json:"strikes"`  // rounds in a row with nothing accepted between them
	Since    Micros  `json:"since"`    // when the first of those was
	Accepted float64 `json:"accepted"` // calls accepted before it
}

const (
	firstPause   = 100 * store.Millisecond
	longestPause = 30 * store.Second

	hopelessRounds = 5
	hopelessAfter  = 90 * store.Second
)

// Refused starts a new round. It returns the least time to stop for, which
// doubles for as long as no more than doubt calls are accepted.
func (b *Backoff) Refused(now Micros, accepted, doubt float64) Micros {
	if b.Strikes == 0 || accepted-b.Accepted > doubt {
		b.Strikes, b.Since, b.Accepted = 0, now, accepted
	}
	b.Round++
	b.Strikes++
	b.Accepted = min(b.Accepted, accepted)
	if b.Strikes == 1 {
		return 0
	}
	return min(firstPause*Micros(int(1)<<min(b.Strikes-2, 16)), longestPause)
}

// Hopeless reports whether the server has refused everything for so long that
// waiting on is no use.
func (b *Backoff) Hopeless(now Micros) bool {
	return b.Strikes >= hopelessRounds && now-b.Since >= hopelessAfter
}
