package policy

import (
	"cmp"

	"github.com/weir/weir/internal/store"
)

// Pace is a rate learned from refusals alone.
//
// A server that refuses twice, with calls waiting all the while, has given all
// that it allows in between: accepted calls over elapsed time is its rate. The
// pace starts just under that and rises ever faster until the next refusal.
// Each such cycle costs a refusal or two, so cycles start short, while the
// measure is rough, and lengthen until that cost is well under 1%.
type Pace struct {
	Rate     float64 `json:"rate"`     // calls a second that the cycle starts from; 0: no pace
	Measured float64 `json:"measured"` // the best measure so far, or 0; Rate may be bolder

	// The measure runs from the end of the last refusal's stated wait.
	From     Micros  `json:"from"`
	Anchor   float64 `json:"anchor"` // that refusal's Seq
	Accepted float64 `json:"accepted"`
	// Since and Before are From and Accepted as of the last refusal with a wait.
	Since  Micros  `json:"since,omitzero"`
	Before float64 `json:"before,omitzero"`

	// The cycle runs from when sending resumed, and is planned to last for
	// both Calls and Time.
	Start Micros  `json:"start"`
	Seq   float64 `json:"seq"`
	Calls float64 `json:"calls"`
	Time  Micros  `json:"time"`

	// A long run of refusals is an outage, or the rest of a long window. The
	// measure Across it is held back until a second run shows it to be Windowed.
	Across   float64 `json:"across,omitzero"`
	Windowed bool    `json:"windowed,omitzero"`

	Decline Decline `json:"decline,omitzero"`
}

// A Refusal is the first of its round.
type Refusal struct {
	At, Now  Micros  // when the call left, and when its reply came
	Seq      float64 // the call's place among all that were sent
	Accepted float64 // how many of those were accepted
	Wait     Micros  // what the server asked for; 0: nothing
	Recent   Sample  // an earlier call, a second or two back
	Limit    float64 // the configured calls a second; 0: none
}

// A Sample is a call's place in the fleet's traffic.
type Sample struct {
	At  Micros
	Seq float64
}

const (
	shortCycle, trialCycle, longCycle = 8.0, 32.0, 400.0
	shortTime, longTime               = 400 * store.Millisecond, 6 * store.Second

	// The pace is Rate × (under + climb × x⁴), x being how much of the planned
	// cycle has passed. It averages Rate over a whole cycle, and doubles in a
	// little over two.
	under, climb = 0.992, 0.04

	slowest = 1.0 / 600 // calls a second
	quiet   = 10 * store.Minute
)

func perSecond(calls float64, d Micros) float64 {
	return calls / float64(max(d, store.Millisecond)/store.Second)
}

// At returns the pace, in calls a second, when the fleet has sent seq calls.
// It rises with calls as well as time, so that an idle spell proves nothing.
func (p *Pace) At(now Micros, seq float64, probing bool) float64 {
	if !probing || p.Rate == 0 {
		return p.Rate * under
	}
	x := min((seq-p.Seq)/max(p.Calls, 1), float64((now-p.Start)/max(p.Time, 1)), 1000)
	x = max(x, 0)
	return p.Rate * (under + climb*x*x*x*x)
}

// Lapsed reports whether ten minutes have passed without a refusal, and demand
// has fallen well under the pace or the pace risen far above it.
func (p *Pace) Lapsed(now Micros, seq float64, probing bool) bool {
	if p.Rate == 0 || now-p.Start < quiet {
		return false
	}
	sent := perSecond(seq-p.Seq+1, now-p.Start)
	return sent < p.Rate/2 || p.At(now, seq, probing) > 8*max(sent, p.Rate)
}

// Refused starts a new cycle, and returns how long to stop for. pause is what
// the backoff asks.
func (p *Pace) Refused(r Refusal, pause Micros, probing bool) Micros {
	if p.Rate > 0 && r.At < p.Start+store.Second/Micros(2*p.Rate) && p.Seq == p.Anchor {
		// Not one call has been accepted since the measure began, so the count
		// then, which calls on the wire had blurred, is the count now.
		p.Accepted = r.Accepted
	}
	accepted := r.Accepted - p.Accepted
	p.Decline.refused()
	switch {
	case p.Rate == 0:
		if p.guess(r); r.Limit == 0 {
			pause = max(pause, 2*firstPause)
		}
	case r.Wait > store.Second && p.From != p.Since:
		p.windowSpent(r, probing)
	case !p.measurable(r, accepted):
		p.refusedAgain(r)
	case p.long(p.Start-p.From) && !p.Windowed:
		p.Across = perSecond(accepted, r.At+r.Wait-p.From)
		p.Rate, p.Measured, p.Calls = max(p.Rate, p.Across), cmp.Or(p.Measured, p.Across), max(p.Calls, trialCycle)
		p.anchor(r)
	default:
		p.measure(r, accepted, probing)
	}
	p.Rate = max(p.Rate, slowest)
	if r.Limit > 0 {
		p.Rate = min(p.Rate, r.Limit)
	}
	pause = max(pause, p.rest(r))
	p.Start, p.Seq = r.Now+pause, r.Seq
	return pause
}

// rest returns how long to stop for after a lone refusal.
func (p *Pace) rest(r Refusal) Micros {
	if r.Wait > 0 || p.Decline.Held > 0 {
		return r.Wait
	}
	least := 10 * store.Millisecond
	if p.Windowed {
		least = store.Second
	}
	// Two slots leave a bucket some slack for jitter. Two round trips let this
	// round's refusals be counted before the next begins.
	return max(least, min(2*store.Second/Micros(p.Rate), 2*store.Second), min(2*(r.Now-r.At), firstPause))
}

// refusedAgain takes in a refusal that brings no measure: it belongs to the
// same shortage as the last, or to an outage.
func (p *Pace) refusedAgain(r Refusal) {
	p.Accepted = min(p.Accepted, r.Accepted)
	switch {
	case p.long(r.At - p.Start):
		// Nobody was asking in between.
		p.Across = 0
		p.anchor(r)
	case r.Wait > 0:
	case p.Across > 0 && p.long(r.Now-p.From):
		p.Rate, p.Measured, p.Accepted = p.Across, p.Across, r.Accepted
		p.Calls, p.Time, p.Across, p.Windowed = shortCycle, store.Minute, 0, true
	case p.long(r.Now-p.From) || p.Decline.Held > 0:
	case p.Measured == 0 || p.Calls < trialCycle && !p.Windowed:
		p.Rate = max(p.Rate/2, min(p.Rate, 1))
	}
}

// windowSpent takes in a long wait that follows a bare refusal. That one came
// partway through the window, so a measure from it would miss most of the calls.
func (p *Pace) windowSpent(r Refusal, probing bool) {
	rate := p.Rate / 2
	if p.Since > 0 {
		rate = max(rate, perSecond(r.Accepted-p.Before, r.At+r.Wait-p.Since))
	}
	if !probing {
		rate = min(rate, p.Rate)
	}
	p.Rate, p.Measured, p.Across, p.Decline = rate, rate, 0, Decline{}
	p.anchor(r)
}

// long reports whether d is more than the pace itself could explain.
func (p *Pace) long(d Micros) bool { return d > max(3*store.Second, 4*store.Second/Micros(p.Rate)) }

// anchor starts the next measure.
func (p *Pace) anchor(r Refusal) {
	if p.From, p.Anchor, p.Accepted = r.At+r.Wait, r.Seq, r.Accepted; r.Wait > 0 {
		p.Since, p.Before = p.From, p.Accepted
	}
}

// guess sets a pace from one refusal. Too high is the cheaper mistake, since
// the next refusal then comes soon and brings a measure.
func (p *Pace) guess(r Refusal) {
	*p = Pace{Calls: shortCycle, Time: max(shortTime, min(r.Wait, store.Minute))}
	p.anchor(r)
	switch {
	case r.Limit > 0 && r.Wait > 0:
		p.Rate = r.Limit
	case r.Limit > 0:
		// The limit is likely right, and the server strict about spacing.
		p.Rate, p.Calls, p.Time = 0.91*r.Limit, longCycle, longTime
	default:
		p.Rate = max(r.recent(0)/2, 1)
	}
}

// recent returns the sending rate just before the refusal, spread over a
// further wait.
func (r *Refusal) recent(wait Micros) float64 {
	return perSecond(r.Seq-r.Recent.Seq, max(r.At-r.Recent.At, 50*store.Millisecond)+wait)
}
