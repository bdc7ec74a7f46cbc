package policy

import (
	"math"

	"github.com/weir/weir/internal/store"
)

// A Reading is what one reply says about one budget.
type Reading struct {
	At, Now Micros  // when the call left, and when its reply came
	Seq     float64 // the call's place among the partition's
	Mark    float64 // units drawn on the budget, up to and including this call
	Cost    float64

	Limit, Remaining float64
	HasRemaining     bool
	Reset, Window    Micros

	Spent bool   // the call was refused for want of this budget,
	Wait  Micros // and told to wait this long

	Reserve float64 // the share to leave to others
	MaxWait Micros  // the longest that a reading may stop calls
}

// Budget follows a quota that the server states, and plans how to spend it.
//
// Headers do not say how the server counts, so Budget starts by assuming a
// fixed window, where nothing returns before the reset. A window that ends
// without a refill shows that the budget is Rolling instead.
type Budget struct {
	Limit   float64 `json:"limit"`
	Ceiling float64 `json:"ceiling"` // the Mark at which it will be spent
	End     Micros  `json:"end"`     // the reset is no later than this
	Span    Micros  `json:"span"`    // the window, stated or seen
	// Credit is how much may go at wire speed: up to half of what is left,
	// regained by sending slower than planned.
	Credit float64 `json:"credit"`

	// The latest reading.
	At   Micros  `json:"at"`
	Now  Micros  `json:"now"`
	Mark float64 `json:"mark"`

	// The window's first reading, against which other consumers show.
	Opened Micros  `json:"opened"`
	First  float64 `json:"first"`
	Own    float64 `json:"own"`             // our Mark when the window began
	Others float64 `json:"others,omitzero"` // units a second that they take

	// The last reading of a full budget, against which a refill shows.
	Began Micros  `json:"began,omitzero"`
	Base  float64 `json:"base,omitzero"`

	Early   bool `json:"early,omitzero"`   // the server rounds resets down
	Refills bool `json:"refills,omitzero"` // the last reset brought all of it back
	Timed   bool `json:"timed,omitzero"`   // the server states resets
	Rolling bool `json:"rolling,omitzero"` // a bucket, a sliding log or a sliding counter
	Drips   bool `json:"drips,omitzero"`   // and it refills before its reset
	Firm    bool `json:"firm,omitzero"`    // a call that counted on that was refused
}

const (
	// unlimited is a Mark that is never reached.
	unlimited = 1e15
	// farOff is the reset beyond which a budget is counted but not spread.
	farOff = 65 * store.Minute
	// refilled is the share of its limit that a new fixed window shows at least.
	refilled = 2.0 / 3
)

// Read takes in a reading, and reports whether it changed the plan.
func (b *Budget) Read(plan *store.Plan, r *Reading) bool {
	switch {
	case !r.HasRemaining:
		return b.readPolicy(plan, r)
	case r.Seq <= plan.Seq:
		return b.readLate(plan, r)
	case r.Remaining > r.Limit && r.Limit == b.Limit && r.Now < b.End:
		return false // more left than there ever was
	case b.Refills && !r.Spent && r.Limit == b.Limit && r.Now < b.End && r.Reset > 2*b.Span+2*store.Second:
		return false // nor does a window grow so while it runs
	}
	if r.Spent && b.Rolling && r.Mark > b.Ceiling {
		b.Firm, b.Drips = true, false
	}
	reset, slop := b.reset(r)
	b.follow(r, reset, slop, plan.Seq == 0 || b.End == 0)
	b.plan(plan, r, reset)
	return true
}

// reset returns an upper bound on the time to the reset, and by how much it
// may be too long. A whole second may be rounded up twice: once by the server,
// and once by measuring against its Date.
func (b *Budget) reset(r *Reading) (reset, slop Micros) {
	b.Timed = b.Timed || r.Reset > 0
	if b.Timed && r.Reset == 0 && !b.Rolling && r.Remaining < b.Limit/2 && r.Now < b.End+store.Second && !b.Early {
		// The reset has come and the window has not ended.
		b.Early, b.End = true, b.End+store.Second
	}
	switch {
	case b.Early:
		return r.Reset + store.Second, 2 * store.Second
	case r.Reset > 0 && wholeSeconds(r.Reset):
		return r.Reset, 2 * store.Second
	case r.Reset > 0:
		return r.Reset, store.Second
	case r.Window > 0 && !b.Timed:
		return r.Window, r.Window
	}
	// With no time stated, spending what is left over a second settles at the
	// rate at which it refills.
	return store.Second, store.Second
}

func wholeSeconds(d Micros) bool { return int64(d)%int64(store.Second) == 0 }

// follow updates what is known of the window.
func (b *Budget) follow(r *Reading, reset, slop Micros, first bool) {
	if b.Limit = max(b.Limit, r.Remaining); r.Limit >= r.Remaining {
		b.Limit = max(r.Limit, 1)
	}
	end, ceiling := r.Now+reset, r.Mark+r.Remaining
	full := r.Remaining+r.Cost >= refilled*b.Limit
	jumped := r.Now >= b.End-slop && ceiling > b.Ceiling+max(b.Limit/4, 1) && !b.Rolling
	if first || r.Remaining+r.Cost >= b.Limit {
		b.Began, b.Base = r.At, ceiling
	}

	switch {
	case first || r.At >= b.End || r.At+reset-slop > b.End || jumped:
		if first || full {
			b.Span = 0
		}
		b.Refills = !first && full && !b.Rolling
		b.Rolling = !first && !full
		b.Drips = b.Rolling && !b.Firm && reset > b.Span/2
		used, sent := max(b.Limit-r.Remaining, r.Cost), r.Mark-b.Mark
		if first {
			// A fleet's first calls leave together, and this one may have led.
			used, sent = used+16*r.Cost, r.Seq*r.Cost
			b.Credit, b.At, b.Mark = unlimited, r.At, r.Mark
		}
		b.Own = r.Mark - min(used, sent)
		b.End, b.Opened, b.First, b.Others = end, r.At, ceiling, b.Others/2
	case b.Rolling:
		b.End = end
		if full {
			b.Rolling, b.Drips, b.Opened, b.First = false, false, r.At, ceiling
		}
	default:
		b.End = min(b.End, end)
		if r.At-b.Opened >= b.Span/8 {
			b.Others = perSecond(max(b.First-ceiling, 0), r.At-b.Opened)
		}
		// Calls overtake each other, so one that overlapped the last may show
		// more than is left. Believe a drop at once and a rise slowly.
		if ceiling > b.Ceiling && r.At < b.Now {
			ceiling = b.Ceiling + min((ceiling-b.Ceiling)/8, r.Mark-b.Mark)
		}
	}
	if b.Span = max(b.Span, reset); r.Window > 0 {
		b.Span = r.Window
	}
	b.Ceiling = ceiling
}

func (b *Budget) plan(p *store.Plan, r *Reading, reset Micros) {
	latency := r.Now - r.At
	unit := b.Span / Micros(b.Limit)
	// A bucket that is nearly full looks like a very short window, but each
	// unit that it lacks takes its part of the reset to return.
	refill := max(unit, reset/Micros(max(b.Limit-r.Remaining, 1)))
	next := store.Plan{Seq: r.Seq, Resume: b.End + 2*store.Millisecond, Gap: max(min(refill, store.Second), 3*latency/2, 20*store.Millisecond)}

	var left float64
	if b.Rolling {
		left = b.Ceiling - r.Mark - r.Reserve*b.Limit
		next.Interval = b.rollingInterval(r, left, reset)
	} else {
		left = min(b.Ceiling, b.Own+(1-r.Reserve)*b.Limit) - r.Mark
		left, next.Interval = b.spread(r, left)
	}
	switch {
	case b.Drips:
		// Count on half of the refill, to be safe.
		next.Drip = 2 * unit / Micros(1-r.Reserve)
		next.Resume = min(b.End, r.Now+next.Drip*Micros(1-min(left, 0)))
	case b.untilFull(reset):
		next.Resume = min(b.End, r.Now+4*unit)
	case b.Rolling && !b.Firm && r.Reset == store.Second && r.Window > 0:
		// "One second" is the least that the server can say.
		next.Resume = min(b.End, r.Now+3*unit/2)
	}
	left = max(left, 0)
	if r.Spent {
		left, next.Resume = 0, r.Now+r.Wait
	}
	next.Resume = min(next.Resume, r.Now+r.MaxWait)
	next.Ceiling = r.Mark + left

	spare := left / 2
	if b.Rolling && !b.Drips {
		// A log repeats every lull a window later, and a burst after the lull
		// would use up what is needed to cross it then.
		spare = min(spare, max(spare-float64(store.Second/next.Interval), 1))
	}
	b.earn(r, p.Interval, spare)
	if next.Free = r.Mark + max(b.Credit, 0); reset > farOff {
		next.Free = next.Ceiling
	}
	*p = next
}

// earn moves the credit on to r, for calls that were planned interval apart.
func (b *Budget) earn(r *Reading, interval Micros, most float64) {
	earned := float64(max(r.At-b.At, 0)/max(interval, 1e-3)) - (r.Mark - b.Mark)
	b.Credit = max(min(b.Credit+earned, most), -1)
	b.At, b.Now, b.Mark = r.At, r.Now, r.Mark
}

// spread plans a fixed window: it returns how much of left to spend, and how
// far apart.
func (b *Budget) spread(r *Reading, left float64) (float64, Micros) {
	latency, time := r.Now-r.At, max(b.End-r.At, 0)
	aim, scouts := time, 0.0
	if !b.Refills && b.Limit >= 20*r.Cost && r.Reset > 0 && r.Reset <= farOff {
		// If the window slides, the call that finds out needs room.
		left -= r.Cost
	}
	if b.Early || r.Reset > 0 && (wholeSeconds(r.Reset) || b.Span > 3*store.Second) {
		// The window may close a second before End, so be done by then. A few
		// calls stay back to find out when, since some servers start the next
		// window only at the next call.
		aim, scouts = max(time-store.Second-latency, time/8), b.scouts()
	}
	ours := max(left-b.Others*float64(aim/store.Second), left/2)
	interval := time / Micros(max(ours, 0)+1)
	if ours > scouts {
		interval = aim / Micros(ours-scouts+1)
	}
	if b.Others*float64(b.Span/store.Second) >= 1 {
		// They will have taken more by the time that the next call arrives.
		left -= 1 + math.Floor(b.Others*float64((interval+latency)/store.Second))
	}
	return left, interval
}

// scouts balances the calls that may go unspent against the delay in finding
// the next window, which matters only when windows are short.
func (b *Budget) scouts() float64 {
	affordable := b.Limit / 100
	if b.Span < 9*store.Second {
		affordable = max(b.Limit/10, min(b.Limit/4, 1))
	}
	return math.Floor(min(math.Sqrt(perSecond(b.Limit, b.Span)), affordable))
}

// rollingInterval plans a budget that comes back bit by bit. Its even rate
// leaves a unit and a round trip in hand, so that a reply never says "spent".
func (b *Budget) rollingInterval(r *Reading, left float64, reset Micros) Micros {
	even := (b.Span + min(2*(r.Now-r.At), b.Span/50)) / Micros(max((b.Limit-r.Cost)*(1-r.Reserve), 0.5))
	if r.Window == 0 && wholeSeconds(b.Span) {
		// The span may be a second too long, which shows as a surplus.
		even *= 1 - min(Micros(4*max(left-2, 0)/b.Limit), store.Second/b.Span, 0.5)
	}
	spread := reset / Micros(max(left, 0)+1)
	age := r.At - b.Began
	switch {
	case b.untilFull(reset) && age < b.Span && b.Ceiling-b.Base < float64(age/even)/2:
		// Nothing has come back yet, and in a log nothing will for a whole span.
		// A few stay back, for calls that a fleet has drawn and not yet sent.
		return max(even, (b.Span-age)/Micros(max(left-1-min(b.Limit/32, 8), 1)))
	case b.Drips:
		return min(even, spread)
	case reset > 2*store.Second+2*even && !b.untilFull(reset):
		return max(even, spread)
	}
	return even
}

// untilFull reports whether a rolling budget's reset is when all of it will be
// back, which says nothing of when the next unit will.
func (b *Budget) untilFull(reset Micros) bool {
	return b.Rolling && reset >= b.Span-store.Second && b.Span > 2*store.Second
}

// readLate takes in a reply that a later call's has overtaken. It can only
// lower what is left, and only of a window that cannot have ended.
func (b *Budget) readLate(p *store.Plan, r *Reading) bool {
	reset, slop := b.reset(r)
	// The server may have counted it after all those that overtook it.
	ceiling := max(r.Mark, b.Mark) + r.Remaining
	if b.Rolling || r.Now >= b.End-slop || r.Now+reset < b.End-slop {
		ceiling = unlimited
	}
	b.Ceiling = min(b.Ceiling, ceiling)
	if r.Spent && r.Wait > 0 {
		resume := r.Now + min(r.Wait, r.MaxWait)
		if ceiling = min(ceiling, r.Mark); resume > p.Resume || p.Ceiling > b.Mark {
			p.Resume, ceiling = resume, min(ceiling, p.Ceiling-1)
		}
	}
	if ceiling >= p.Ceiling {
		return false
	}
	p.Ceiling, p.Free = ceiling, min(p.Free, ceiling)
	return true
}

// readPolicy takes in a rate with no count. It only spaces calls, and yields
// to a count that is still in date.
func (b *Budget) readPolicy(p *store.Plan, r *Reading) bool {
	if r.Seq <= p.Seq || r.Now < b.End {
		return false
	}
	if p.Seq == 0 {
		b.Credit, b.At, b.Mark = unlimited, r.At, r.Mark
	}
	b.Limit, b.Span, b.End = r.Limit, r.Window, 0
	share := r.Limit * (1 - r.Reserve)
	b.earn(r, p.Interval, share/2)
	interval := r.Window / Micros(share)
	*p = store.Plan{Seq: r.Seq, Free: r.Mark + max(b.Credit, 0), Ceiling: unlimited, Interval: interval, Gap: min(interval, r.MaxWait)}
	return true
}

// Retire stops following a budget that the server has ceased to state: call
// seq left at the given time, and its reply did not mention it.
func (b *Budget) Retire(p *store.Plan, at Micros, seq float64) bool {
	if seq <= p.Seq || p.Free == unlimited || at < min(b.End, p.Resume) || b.End == 0 && at < b.At+b.Span {
		return false
	}
	*b, *p = Budget{Mark: b.Mark}, store.Plan{Seq: seq, Free: unlimited, Ceiling: unlimited}
	return true
}

// Left returns what is thought to remain once used units have been drawn.
func (b *Budget) Left(used float64) float64 {
	if b.End == 0 {
		return b.Limit
	}
	return max(b.Ceiling-used, 0)
}
