package shaper

import (
	"cmp"
	"slices"

	"github.com/weir/weir/internal/admit"
)

// absolute is the rank of a gate that no priority passes.
const absolute = 1 << 10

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

	alarm  alarm
	parked []*lane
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
	if g.alarm.at != 0 {
		s.set(&g.alarm, g.until, now, g)
	}
}

// park puts l to sleep at g.
func (s *shaper) park(l *lane, g *gate, now micros) {
	l.soft = g.soft
	if !g.keyWide {
		l.gate, l.place = g, len(g.parked)
		g.parked = append(g.parked, l)
		s.settle(l)
	}
	if g.alarm.at == 0 {
		if s.armed == nil {
			s.armed = make(map[*gate]struct{})
		}
		s.armed[g] = struct{}{}
		s.set(&g.alarm, g.until, now, g)
	}
	s.dropHopeless(l, g, now)
}

// unpark wakes l alone.
func (s *shaper) unpark(l *lane) {
	g := l.gate
	if g == nil {
		return
	}
	last := len(g.parked) - 1
	g.parked[l.place], g.parked[last].place = g.parked[last], l.place
	g.parked = slices.Delete(g.parked, last, last+1)
	if l.gate = nil; last == 0 {
		s.disarm(g)
	}
	s.settle(l)
}

func (s *shaper) disarm(g *gate) {
	g.alarm.stop()
	delete(s.armed, g)
}

// open forgets what g knew and wakes its lanes, the longest unserved first.
func (s *shaper) open(g *gate) {
	if g.until == 0 {
		return
	}
	g.until, g.due = 0, 0
	s.disarm(g)
	slices.SortFunc(g.parked, func(a, b *lane) int { return cmp.Compare(a.served, b.served) })
	for _, l := range g.parked {
		l.gate = nil
		s.settle(l)
	}
	clear(g.parked)
	g.parked = g.parked[:0]
}

func (g *gate) ring(s *shaper, now micros) {
	if now < g.until {
		s.set(&g.alarm, g.until, now, g)
		return
	}
	s.open(g)
}

// gates yields the gates that stand before l, those of the whole key first.
func (s *shaper) gates(l *lane, yield func(*gate) bool) bool {
	if !yield(&s.pause) || !yield(&l.part.hold) {
		return false
	}
	for _, m := range l.meters {
		if !yield(&m.gate) {
			return false
		}
	}
	for _, b := range l.budgets {
		if !yield(b.gateFor(l)) {
			return false
		}
	}
	return l.part.pace == nil || yield(&l.part.pace.gate)
}

// obstacle returns the gate that keeps l from asking the store, or nil.
func (s *shaper) obstacle(l *lane, rank int, now micros) (found *gate) {
	s.gates(l, func(g *gate) bool {
		if g.stops(rank, now) {
			found = g
		}
		return found == nil
	})
	if found == nil && s.rampRoom(l, 1) < 1 {
		found = s.rampGate(l.part, now)
	}
	return found
}
