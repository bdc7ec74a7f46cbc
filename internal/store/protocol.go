// Package store is the protocol between a shaper and the place where its
// counters live, and [Table], the in-process implementation of that protocol.
//
// The store counts; the shaper decides. The store knows the arithmetic of each
// kind of counter and whose turn it is, and keeps policy state as opaque notes.
// Everything that a replica offers is merged so that offering it twice is
// harmless, apart from [Counter.Adjust] and [Exchange.Waste]. Replicas offer
// what they know on every exchange, which also refills a store that lost it.
package store

import (
	"context"
	"math"
	"time"
)

// Micros is a span in microseconds, or an instant as microseconds since the
// Unix epoch on the store's clock. It is a float64 so that Go and Lua compute
// the same results.
type Micros float64

// Spans that the protocol and its users share.
const (
	Millisecond Micros = 1000
	Second             = 1000 * Millisecond
	Minute             = 60 * Second

	// Lease is how long a replica's concurrency slots outlive its last word.
	Lease = 10 * Second
	// Memory is how long notes and plans outlive their last use and hold.
	Memory = 15 * Minute
)

// Span converts a duration.
func Span(d time.Duration) Micros { return Micros(d) / 1000 }

// Duration converts a span, rounding up and saturating.
func (m Micros) Duration() time.Duration {
	const most = 1 << 62
	return time.Duration(max(-most, min(math.Ceil(float64(m)*1000), most)))
}

// Backend is a store that several replicas share.
type Backend interface {
	// Exchange runs x atomically and fills in its results. It gives up on
	// a silent store by itself, and keeps no reference to x. A shaper has one
	// exchange under way at a time.
	Exchange(ctx context.Context, x *Exchange) error
	// Watch calls f with every notice until stop returns. f does not block.
	Watch(f func(Notice)) (stop func())
}

// A Notice hints that an exchange would bring news. It may be lost.
type Notice struct {
	Key       string // "": any key, because notices were missed or the store's health changed
	Partition string // the [Exchange.Partition] that caused it
	Replica   string // the sender, which has no need of it
	News      News
}

// News says what an exchange changed for the other replicas.
type News uint8

// The kinds of news.
const (
	KeyChanged       News = 1 << iota // the key's note or epoch
	PartitionChanged                  // the partition's note or hold
	Freed                             // a counter has room sooner than its tickets expect
)

// A Note is policy state that the store keeps without reading. The higher Gen
// wins; between equals, the one that came first.
type Note struct {
	Gen  int64
	Data string
}

// An Exchange reports what one lane of one replica has learned, and draws
// slots for it. Fields marked "both" go in as what the replica knows and come
// back as what the store now holds.
type Exchange struct {
	Key       string
	Partition string // a digest; "" when the key has one partition
	Replica   string
	Waiting   int // calls queued for the key on this replica, for operators

	// Epoch (both) counts an operator's interventions. Holds and plans from an
	// earlier epoch are void, whether stored or offered.
	Epoch int64
	// KeyNote and Note (both) belong to the key and to the partition. Nothing
	// is granted to a replica whose notes or epoch were out of date, since it
	// chose its counters by them.
	KeyNote, Note Note
	// Hold (both) is how long from now the partition must stay silent.
	Hold Micros
	// Seq (both) counts the slots granted to the partition, and Wasted (both)
	// those that were refused or never used. Waste adds to the latter.
	Seq, Wasted, Waste float64

	// Counters all give a slot, or none does.
	Counters []Counter

	Want   int  // slots for calls that are waiting; 0 only reports
	Spare  int  // further slots, given only if they are due at once
	More   bool // further calls wait behind those, and will be asked for next
	Rank   int  // a higher rank goes before a lower one's tickets
	Waited bool // calls were already waiting, so any lateness is ours to make up
	Leave  bool // with Want 0: give up this replica's tickets

	Lead    Micros // no slot is sooner than this, so that the reply can arrive
	Horizon Micros // nor a batch's first further off than Lead plus this; 0: no tickets either
	Span    Micros // nor this long after the first of its batch

	Result `json:"-"`
}

// Values of [Result.Bound] that are not an index into the counters.
const (
	Unbound = -1 - iota // nothing made the lane wait
	Held                // the partition's hold
	Stale               // the replica's notes, epoch or clock: ask again
)

// Result is the part of an [Exchange] that only the store writes.
type Result struct {
	Now      Micros
	Slots    []Micros // when each granted call may go, in order
	Bound    int      // the counter that set the last slot, or refused the first
	Due      Micros   // with no slots: when one is expected; Now if nobody can tell
	Back     Micros   // when to draw again
	Passed   bool     // a higher rank's ticket is ahead
	News     News
	Degraded bool  // the shared store is down, and its outage policy answered
	Cause    error // with Degraded: why it is down
}

// Kind is a counter's algorithm. The values are part of the stored format.
type Kind uint8

// The kinds of counter.
const (
	Leaky      Kind = iota + 1 // Count per Period, evenly spaced
	Token                      // the same rate, with Burst at once
	Fixed                      // Count in each aligned Period
	Log                        // Count in any Period
	Sliding                    // Count in this aligned Period plus the overlapping part of the last
	Concurrent                 // Count at once
	Stated                     // a server's budget, spent by its Plan
)

// A Counter is one limit as a lane draws on it. Its parameters travel with
// every exchange and are not stored, so editing a limit refills nothing.
type Counter struct {
	Name string // unique within the key; letters, digits and punctuation other than braces
	Kind Kind
	Cost float64 // units that one slot takes
	// Wide marks a counter that other lanes need too. A slot taken ahead of
	// time blocks a counter until then, so a narrower one may not book it ahead.
	Wide bool

	Count  float64
	Period Micros
	Burst  float64 // Token
	Late   Micros  // Leaky: the most lateness that is made up
	MinGap Micros  // Leaky: the least time between slots while making it up
	Edge   Micros  // Fixed: the next boundary, or any earlier one

	// Held (Concurrent) is how many slots this replica holds. Stating the
	// total renews its lease, and repairs any lost grant or release.
	Held float64

	Plan     Plan // Stated (both)
	Unspaced bool // Stated: ignore Plan.Interval

	// Adjust corrects earlier slots. A backend applies it at most once.
	Adjust []Adjustment `json:",omitempty"`

	// Used comes back as the units that now count against the limit. For
	// Stated it goes both ways, and is all that was ever drawn.
	Used float64
}

// An Adjustment charges (or, if negative, refunds) units for the slot at At.
type Adjustment struct {
	At     Micros
	Units  float64
	Unused bool `json:",omitzero"` // the slot went unused, rather than costing less
}

// A Plan says how to spend a budget that the server stated. Free and Ceiling
// are values of [Counter.Used]. The plan with the higher Seq wins; between
// equals, the one with the lower Ceiling.
type Plan struct {
	Seq      float64 // the slot whose reply it rests on; 0: no plan, and no limit
	Free     float64 // up to here, calls are not spaced
	Ceiling  float64 // up to here, they are Interval per unit apart
	Interval Micros
	Resume   Micros // beyond Ceiling, calls wait for this instant,
	Drip     Micros // and this much longer for each further unit,
	Gap      Micros // and go this far apart
	Data     string // the policy's own state
}

// Supersedes reports whether p replaces old.
func (p *Plan) Supersedes(old *Plan) bool {
	return p.Seq > old.Seq || p.Seq == old.Seq && p.Ceiling < old.Ceiling
}
