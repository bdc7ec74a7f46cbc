package policy

// A Decline watches for cuts that bring no relief. A real limit gives the same
// measure again and again. A server that refuses a share of calls whatever
// their rate gives a lower one each time, and would be followed down to nothing.
type Decline struct {
	Cycles int     `json:"cycles"` // in a row that ended early
	From   float64 `json:"from"`   // the third of their measures; the first are often wild
	To     float64 `json:"to"`     // the last
	Held   int     `json:"held"`   // cycles for which the pace is still kept up
}

const futileCycles, heldCycles = 6, 40

// floor takes in a cycle's measure, and returns the least pace for the next.
func (d *Decline) floor(measured, accepted float64) float64 {
	switch d.Cycles++; {
	case d.Held > 0:
		d.Cycles = 0
		if d.Held--; measured < 1.2*d.To {
			// Going faster gained nothing, so this looks like a limit after all.
			d.Held = max(d.Held-heldCycles/2, 0)
		}
	case accepted >= 0.9*longCycle:
		*d = Decline{}
	case d.Cycles == 3:
		d.From = measured
	case d.Cycles >= futileCycles && measured < 0.7*d.From:
		d.To, d.Held = measured, heldCycles
	}
	if d.Held == 0 {
		return 0
	}
	return 2 * d.From
}
