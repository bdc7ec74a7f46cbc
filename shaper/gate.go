package shaper

import (
	"container/heap"
	"slices"

	"github.com/weir/weir/internal/admit"
)

const (
	// absolute is the rank of a gate that no priority passes.
	absolute = 1 << 10
	// crowd is the most lanes that an opening gate wakes all at once.
	crowd = 8
)

// A gate remembers that something has no room until a given time, so that the
// lanes behind it sleep instead of asking the store.
type gate struct {
	constraint admit.Constraint
	detail     string
	// keyWide marks a gate that stops every lane. The lanes then stay in
	// their order in the queue, rather than each being parked and woken.
	keyWide bool

	until micros // when to ask again
	due   micros // when a slot is expected; at least until, unless unknown
	rank  int    // a lane of a higher rank may still ask
	// soft marks a wait that is only prudence. A call goes past it rather than fail.
	soft bool
	// costly marks a wait that a cheaper call might be spared.
	costly bool

	// contested says that several lanes were waiting when it last opened.
	contested bool

	alarm  alarm
	parked parking
}

// A parking is a heap of lanes: the highest rank first, then the longest unserved.
type parking []*lane

func (p parking) Len() int { return len(p) }

func (p parking) Less(i, j int) bool {
	a, b := p[i], p[j]
	return a.parkedAs > b.parkedAs || a.parkedAs == b.parkedAs && a.served < b.served
}

func (p parking) Swap(i, j int) {
	p[i], p[j] = p[j], p[i]
	p[i].place, p[j].place = i, j
}

func (p *parking) Push(l any) { *p = append(*p, l.(*lane)) }

func (p *parking) Pop() any {
	last := len(*p) - 1
	l := (*p)[last]
	*p = slices.Delete(*p, last, last+1)
	return l
}

// stops reports whether a lane of the given rank must wait at g. Until its
// alarm has let those waiting go first, a gate stays shut.
func (g *gate) stops(rank int, now micros) bool {
	return (now < g.until || g.alarm.at != 0) && rank <= g.rank
}

// shut keeps every lane out until the given time.
func (s *shaper) shut(g *gate, until, now micros) {
	g.until, g.due, g.rank = until, until, absolute
	s.rearm(g, now)
}

// rearm follows a change to g.until.
func (s *shaper) rearm(g *gate, now micros) {
	if g.alarm.at != 0 || len(g.parked) > 0 {
		s.set(&g.alarm, g.until, now, g)
	}
}

// park puts l, whose calls have the given rank, to sleep at g.
func (s *shaper) park(l *lane, rank int, g *gate, now micros) {
	l.soft = g.soft
	if !g.keyWide {
		l.gate, l.place, l.parkedAs = g, len(g.parked), rank
		heap.Push(&g.parked, l)
		s.settle(l)
	}
	if g.alarm.at == 0 {
		s.set(&g.alarm, g.until, now, g)
	}
	s.noteNap(l, rank, g, now)
	s.dropHopeless(l, g, now)
}

// unpark wakes l alone.
func (s *shaper) unpark(l *lane) {
	g := l.gate
	if g == nil {
		return
	}
	heap.Remove(&g.parked, l.place)
	if l.gate = nil; len(g.parked) == 0 {
		g.alarm.stop()
	}
	if l.owed {
		s.link.remind(l)
	}
	s.settle(l)
}

// open forgets what g knew and wakes its lanes. A crowd is left to trickle
// through, since g will most likely shut again after one of them.
func (s *shaper) open(g *gate) {
	if g.until == 0 {
		return
	}
	g.until, g.due = 0, 0
	g.alarm.stop()
	g.contested = len(g.parked) > 1
	s.favorStarved(g)
	if len(g.parked) <= crowd {
		for len(g.parked) > 0 {
			s.unpark(g.parked[0])
		}
		return
	}
	// One lane goes out of order, so that the queue hears of lower priorities.
	s.openings++
	s.unpark(g.parked[s.openings%len(g.parked)])
	if !slices.Contains(s.crowded, g) {
		s.crowded = append(s.crowded, g)
	}
}

// trickle wakes one more lane at each open gate that has any left.
func (s *shaper) trickle() {
	s.crowded = slices.DeleteFunc(s.crowded, func(g *gate) bool { return g.until != 0 || len(g.parked) == 0 })
	for _, g := range s.crowded {
		s.unpark(g.parked[0])
	}
}

// reconsider opens the gates that may have been shut for the cost of a call in
// l that has now given up.
func (s *shaper) reconsider(l *lane) {
	for g := range l.gates {
		if g.costly {
			s.open(g)
		}
	}
}

func (g *gate) ring(s *shaper, now micros) {
	if now < g.until {
		s.set(&g.alarm, g.until, now, g)
		return
	}
	s.open(g)
}

// gates yields the gates that stand before l, those of the whole key first.
func (l *lane) gates(yield func(*gate) bool) {
	if !yield(l.pause) || !yield(&l.part.hold) {
		return
	}
	for _, m := range l.meters {
		if !yield(&m.gate) {
			return
		}
	}
	for _, b := range l.budgets {
		if !yield(b.gateFor(l)) {
			return
		}
	}
	if l.part.pace != nil {
		yield(&l.part.pace.gate)
	}
}

// obstacle returns the gate that keeps l from asking the store, or nil.
func (s *shaper) obstacle(l *lane, rank int, now micros) *gate {
	var stop *gate
	for g := range l.gates {
		// Of two narrow limits, the turn to wait for is that at the slower.
		if g.stops(rank, now) && (stop == nil || stop.narrow() && g.narrow() && g.until > stop.until) {
			stop = g
		}
	}
	if stop != nil {
		return stop
	}
	if s.claim.bars(l) {
		return &s.claim.gate
	}
	if s.rampRoom(l, 1) < 1 {
		return s.rampGate(l.part, now)
	}
	return nil
}
