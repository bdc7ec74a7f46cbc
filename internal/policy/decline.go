package policy

// A Decline watches for cuts that bring no relief. A real limit gives the same
// measure again and again. A server that refuses a share of calls whatever
// their rate gives a lower one each time, and would be followed down to nothing.
// So the pace is held up, while that gets more calls through and refusals come
// hardly more often than they did on the way down.
type Decline struct {
	Cycles int     `json:"cycles"` // in a row that ended early
	From   float64 `json:"from"`   // the third of their measures, as the first are often wild; a hold raises it
	To     float64 `json:"to"`     // the last before the hold

	// Calls were accepted, and Rounds refused, on the way down.
	Calls  float64 `json:"calls"`
	Rounds float64 `json:"rounds"`

	Held   int     `json:"held"`   // cycles for which the pace is still kept up
	Credit float64 `json:"credit"` // rounds of refusal that the hold can still bear
}

const (
	futileCycles, heldCycles = 6, 40
	firstCredit, mostCredit  = 4, 6
)

// refused counts a round of refusal.
func (d *Decline) refused() {
	if d.Held == 0 {
		d.Rounds++
	} else if d.Credit--; d.Credit <= 0 {
		*d = Decline{} // this is a limit after all
	}
}

// floor takes in a cycle's measure, and returns the least pace for the next.
// After a hold that has run its course, one low measure starts another.
func (d *Decline) floor(measured, accepted float64) float64 {
	switch d.Cycles++; {
	case d.Held > 0:
		d.judge(measured, accepted)
	case accepted >= 0.9*longCycle:
		*d = Decline{}
	case d.Cycles == 3:
		*d = Decline{Cycles: d.Cycles, From: measured}
	default:
		if d.Calls += accepted; d.Cycles >= futileCycles && measured < 0.7*d.From {
			d.From, d.To, d.Held, d.Credit = 1.5*d.From, measured, heldCycles, firstCredit
		}
	}
	if d.Held == 0 {
		return 0
	}
	return 1.2 * d.From
}

// judge takes in a cycle at the held pace.
func (d *Decline) judge(measured, accepted float64) {
	run := max(d.Calls, 1) / max(d.Rounds, 1) // calls between refusals, as it was
	switch d.Held--; {
	case measured >= 1.2*d.To:
		d.From, d.Credit = max(d.From, measured), min(d.Credit+accepted/max(run/1.5, 10), mostCredit)
	case accepted >= shortCycle:
		// Going faster gained nothing. A window gives itself away only so, since
		// it accepts as many calls between refusals at any pace.
		if d.Held -= heldCycles / 2; d.Held <= 0 {
			*d = Decline{}
		}
	}
}
