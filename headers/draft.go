package headers

import (
	"cmp"
	"math"
	"time"
)

// A draft is a budget of which only some parts may be known yet.
type draft struct {
	family     uint64
	name, unit string

	limit, remaining, used, refill int64
	limitFraction                  int64 // billionths
	reset, window                  time.Duration

	// has is the roles with a usable value. seen also counts the unusable,
	// which must hold their place when repeated headers pair up by position.
	has, seen role

	absolute   bool // reset was stated as a time rather than a delay
	labeled    bool // name is the server's, not words of the header name
	policy     bool // declares a limit, and takes no state by position
	convincing bool // see name.convincing
}

// begin gives d what a header's name says about it.
func (d *draft) begin(n *name) {
	d.family, d.name, d.unit, d.window = n.family, n.scope, n.fullUnit(), n.window
	d.convincing = n.convincing()
}

func (d *draft) spent() bool { return d.has&roleRemaining != 0 && d.remaining == 0 }

// set records value in the given role. A bare time counts in units of scale.
func (d *draft) set(r role, value string, scale time.Duration, c *clock) {
	d.seen |= r
	var ok bool
	switch r {
	case roleReset, roleResetAgain:
		d.reset, d.absolute, ok = c.until(value, scale)
	case roleWindow:
		d.window, ok = parseSpan(value, scale)
	case roleLabel:
		if ok = value != ""; ok {
			d.name, d.labeled = label(value), true
		}
	default:
		if n, isNumber := parseNumber(value); isNumber {
			d.setCount(r, n)
		}
	}
	if ok {
		d.has |= r
	}
}

func (d *draft) setCount(r role, n number) {
	d.seen |= r
	switch {
	case r == roleRemaining && n.negative:
		d.remaining = -n.whole // complete decides what it means
	case n.negative:
		return
	case r == roleRemaining:
		d.remaining = n.whole
	case r == roleLimit:
		d.limit, d.limitFraction = n.whole, n.billionths
	case r == roleUsed:
		d.used = n.whole
	case r == roleRefill:
		d.refill = n.whole
	}
	d.has |= r
}

// absorb fills the gaps in d from o.
func (d *draft) absorb(o *draft) {
	fresh := o.has &^ d.has
	if fresh&roleLimit != 0 {
		d.limit, d.limitFraction = o.limit, o.limitFraction
	}
	if fresh&roleRemaining != 0 {
		d.remaining = o.remaining
	}
	// A delay beats a time, which is only as exact as Date's whole seconds.
	if o.has&anyReset != 0 && (d.has&anyReset == 0 || d.absolute && !o.absolute) {
		d.reset, d.absolute = o.reset, o.absolute
	}
	if o.labeled {
		d.name, d.labeled = o.name, true
	}
	d.used, d.refill = cmp.Or(d.used, o.used), cmp.Or(d.refill, o.refill)
	d.window = cmp.Or(d.window, o.window)
	if d.unit == "" {
		d.unit = o.unit
	}
	d.has |= o.has
	d.seen |= o.seen
	d.policy = d.policy && o.policy
	d.convincing = d.convincing || o.convincing
}

// complete works out the counts that the others imply.
func (d *draft) complete() {
	if d.remaining < 0 {
		// Beside a real limit this is an overdraft; otherwise it means "unknown".
		if d.remaining = 0; d.limit == 0 {
			d.has &^= roleRemaining
		}
	}
	switch d.has & anyCount {
	case roleLimit | roleUsed:
		d.remaining = max(d.limit-d.used, 0)
		d.has |= roleRemaining
	case roleRemaining | roleUsed:
		d.limit = d.remaining + min(d.used, math.MaxInt64-d.remaining)
		d.has |= roleLimit
	}
	if d.limitFraction > 0 && d.window > 0 && d.limit < math.MaxInt32 {
		// Round the limit up and stretch the window, which keeps the rate.
		stretch := float64(d.limit+1) / (float64(d.limit) + float64(d.limitFraction)/1e9)
		d.window = time.Duration(min(float64(d.window)*stretch, float64(forever)))
		d.limit++
	}
	d.unit = cmp.Or(d.unit, unitRequests)
}

// credible reports whether d is about rate limits and says something.
func (d *draft) credible() bool {
	if !d.convincing && (d.has&roleRemaining == 0 || d.has&anyReset == 0) {
		return false
	}
	if d.seen&anyCount != 0 {
		// A reset beside counts that are all -1 is as meaningless as they are.
		return d.has&(roleLimit|roleRemaining) != 0 || d.has&roleUsed != 0 && d.window > 0
	}
	return d.has&(anyReset|roleWindow) != 0
}

// repeats reports whether d and o state the same budget in two dialects.
func (d *draft) repeats(o *draft) bool {
	both := d.has & o.has
	sameKind := d.has&anyReset != 0 && o.has&anyReset != 0 && d.absolute == o.absolute
	return both&roleLimit != 0 && d.limit == o.limit && d.unit == o.unit &&
		(d.name == o.name || d.name == "" && o.labeled || o.name == "" && d.labeled) &&
		(d.window == o.window || d.window == 0 || o.window == 0) &&
		(both&roleRemaining == 0 || d.remaining == o.remaining) &&
		(!sameKind || (d.reset-o.reset).Abs() <= time.Second)
}

// complements reports whether d and o are halves of one budget whose headers
// are named unevenly, like Requests-Left and Time-Reset.
func (d *draft) complements(o *draft) bool {
	if d.name != o.name || d.unit != o.unit || d.policy || o.policy || d.seen&o.seen != 0 {
		return false
	}
	timesOnly := d.has&anyCount == 0 || o.has&anyCount == 0
	return d.window == o.window || timesOnly && (d.window == 0 || o.window == 0)
}

func (d *draft) budget() Budget {
	return Budget{
		Name: d.name, Unit: d.unit,
		Limit: d.limit, Remaining: d.remaining, HasRemaining: d.has&roleRemaining != 0,
		Reset: d.reset, Window: d.window,
	}
}
