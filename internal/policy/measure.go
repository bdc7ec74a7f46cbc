package policy

import (
	"cmp"
	"math"

	"github.com/weir/weir/internal/store"
)

// nearLimit is the share of a configured limit above which it is taken to be
// about right.
const nearLimit = 0.7

// Doubt returns by how many calls a count of the accepted may be off, because
// of those still on the wire.
func (p *Pace) Doubt(roundTrip Micros) float64 {
	return math.Floor(p.Rate * float64(min(3*roundTrip, 2*firstPause)/store.Second))
}

// measurable reports whether enough calls were accepted since the last measure
// to make a new one.
func (p *Pace) measurable(r Refusal, accepted float64) bool {
	doubt := p.Doubt(r.Now - r.At)
	if r.At+r.Wait-p.From < store.Second || p.long(p.Start-p.From) {
		doubt += 2
	}
	return accepted > doubt && (!p.Windowed || r.Seq-p.Seq > doubt+2)
}

// measure plans the next cycle from the calls that were accepted in this one.
func (p *Pace) measure(r Refusal, accepted float64, probing bool) {
	reached := p.At(r.At, r.Seq, probing)
	if r.Limit > 0 {
		reached = min(reached, r.Limit)
	}
	elapsed := r.At + r.Wait - p.From
	// The count is off by up to a call or so, and within that the earlier
	// measure stands.
	measured := min(max(cmp.Or(p.Measured, p.Rate), perSecond(accepted-0.5, elapsed)), perSecond(accepted+1, elapsed))
	busy := perSecond(r.Seq-p.Seq+1, r.At-p.Start) >= 0.7*p.Rate || r.recent(0) >= 0.9*reached && reached > 2*p.Rate

	rate := min(measured, reached)
	// The more calls that a measure rests on, the longer it binds.
	calls := max(shortCycle, min(max(2*p.Calls, accepted/2), 12*accepted, longCycle))
	time := min(max(2*p.Time, elapsed), longTime)
	switch {
	case !busy:
		// The measure is only our own demand.
		rate = max(measured, min(reached, r.recent(0))/2)
		measured, calls, time = rate, shortCycle, shortTime
	case p.Windowed && p.long(p.Start-p.From):
		// The window's allowance went early; how fast says nothing.
		rate = measured
	case reached > 1.25*p.Rate && p.Calls < longCycle:
		// The limit is well above where the cycle began, so allowance may have
		// gone unused and the measure be low. Go on from where it refused, and
		// as quickly: the search is not over.
		rate = max(measured, min(reached, r.recent(r.Wait))/(under+climb))
		time = min(time, p.Time)
	case reached > 1.25*p.Rate:
		// A settled limit has risen, and the search starts again.
		rate = max(measured, 0.85*min(reached, r.recent(r.Wait)))
		calls, time = longCycle/4, longTime/4
	case measured > nearLimit*r.Limit && r.Limit > 0 && rate < p.Rate:
		// So close to a configured limit, jitter is the likelier cause.
		rate += 0.8 * (p.Rate - rate)
	case measured < 0.8*cmp.Or(p.Measured, p.Rate):
		// The limit has dropped, or the measure is a rough one.
		calls, time = math.Max(shortCycle, min(calls, 4*accepted)), max(shortTime, min(time, 4*elapsed))
	case p.Calls >= trialCycle && reached > (under+climb)*p.Rate && (p.Calls < longCycle || measured > 1.003*p.Measured):
		// Of a server that saves nothing up, the measure is only our own pace.
		// Try going on from where it refused, and again while that pays.
		rate = max(rate, min(reached, r.recent(0))/(under+climb))
	}
	if busy && r.Wait > 0 && r.Wait <= store.Second {
		// Most of so short a wait is rounding, and lost on a server that saves
		// nothing up, so the measure is low. Go on from just under the refusal.
		edge := min(reached, r.recent(0))
		if reached <= p.Rate {
			edge = 0.97 * min(reached, perSecond(accepted, elapsed-r.Wait))
		}
		rate = max(rate, 0.96*edge)
	}
	rate = max(rate, p.Decline.floor(min(measured, reached), accepted))
	if !probing {
		rate = min(rate, p.Rate)
	}
	// A cycle must outlast the wait that ends it many times over.
	if time = max(time, min(40*r.Wait, store.Minute)); p.Windowed {
		time = store.Minute
	}
	p.Rate, p.Measured, p.Calls, p.Time, p.Across = rate, measured, calls, time, 0
	p.anchor(r)
}
