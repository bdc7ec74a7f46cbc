package policy

import "github.com/weir/weir/internal/store"

// RampStep is how long calls wait on a Ramp between calls to Waited.
const RampStep = 50 * store.Millisecond

// A Ramp bounds the calls in flight while nothing is known about a server,
// since all that are out when its limit is reached will be refused. The zero
// value bounds nothing.
type Ramp struct {
	byReplies, byTime float64
}

// NewRamp returns a ramp that starts at n calls.
func NewRamp(n float64) Ramp { return Ramp{n, n} }

// Room returns how many more calls may go, up to most, with inFlight out.
func (r *Ramp) Room(inFlight, most int) int {
	if r.byTime == 0 {
		return most
	}
	return int(min(max(r.byReplies, r.byTime)-float64(inFlight), float64(most)))
}

// Accepted widens the ramp by two calls for each round trip, which keeps the
// overshoot to the square root of what the server took.
func (r *Ramp) Accepted() {
	if r.byTime > 0 {
		r.byReplies += min(2/r.byReplies, 1)
	}
}

// Waited doubles the ramp for every four steps, so that slow calls do not
// stall the start.
func (r *Ramp) Waited() { r.byTime *= 1.19 }
