package shaper

import (
	"math"
	"slices"

	"github.com/weir/weir/internal/admit"
	"github.com/weir/weir/internal/store"
)

// limit returns the last instant at which w may be let out. A call that has to
// queue must leave the server time to answer: otherwise, under overload, every
// call would go just in time to be cancelled.
func (s *shaper) limit(w *waiter) micros {
	return min(w.giveUp+s.slack(), s.lastChance(w))
}

func (s *shaper) lastChance(w *waiter) micros {
	if w.deadline == forever {
		return forever
	}
	// The latency may be that of far slower calls than this one, so a call may
	// always spend a tenth of its time waiting.
	least := max((w.deadline-w.arrived)/10, s.slack())
	return min(max(w.deadline-s.latency.high(), w.arrived+least), w.deadline)
}

// slack is the time that asking the store takes, which is not waiting.
func (s *shaper) slack() micros {
	if s.link == nil {
		return 0
	}
	return 5*store.Millisecond + s.link.trip.high()
}

// estimate returns a time before which w cannot go, and the gate that says so.
func (s *shaper) estimate(l *lane, w *waiter, now micros) (due micros, cause *gate) {
	ahead := s.queue.Ahead(&l.waiting, w.item.Priority, w.item.Tenant)
	if ahead < len(l.slots) {
		return now, nil
	}
	ahead -= len(l.slots)
	due = now
	for g := range l.gates {
		if !g.soft && g.due > due && g.stops(l.rank(w.item.Priority), now) {
			due, cause = g.due, g
		}
	}
	first := due
	rivals := s.queue.Rivals(&l.waiting, w.item.Priority, w.item.Tenant, (*waiter).unfettered)
	for _, m := range l.meters {
		c := &m.counter
		if c.Kind == store.Concurrent || c.Kind != store.Leaky && m.gate.until <= now {
			continue
		}
		units := float64(ahead) * float64(l.key.weight)
		if m.unit != "" {
			units = l.reserved(m, ahead)
		} else if m.gate.keyWide {
			units += float64(rivals)
		}
		if units == 0 {
			continue
		}
		periods := units / c.Count
		if c.Kind != store.Leaky && c.Kind != store.Token {
			periods = math.Floor(periods)
		}
		if t := max(first, m.gate.due) + micros(periods)*c.Period; t > due {
			due, cause = t, &m.gate
		}
	}
	return due, cause
}

// unfettered reports whether only the key's limits can hold w up, so that it
// will surely take its turns at those.
func (w *waiter) unfettered() bool {
	l := w.lane
	return len(l.budgets) == 0 && l.part.pace == nil && l.key.units == "" &&
		!slices.ContainsFunc(l.meters, func(m *meter) bool { return !m.gate.keyWide })
}

// reserved returns what the first n calls of l will take from m, which counts a
// named unit, before another can go; or 0 if that cannot be told.
func (l *lane) reserved(m *meter, n int) float64 {
	if m.refunded || n == 0 || n < l.waiting.Len() {
		return 0
	}
	units := l.queued[m.unit]
	if m.counter.Kind != store.Leaky {
		// The gate's due time already allows for the head's cost.
		units -= m.cost(l.waiting.Head().Value.permit.costs)
	}
	return units
}

// tally adds w's costs, times sign, to those waiting in l.
func (l *lane) tally(w *waiter, sign float64) {
	for _, c := range w.permit.costs {
		if l.queued == nil {
			l.queued = make(map[string]float64)
		}
		l.queued[c.Unit] += sign * float64(c.N)
	}
}

func tooLong(g *gate, wait micros) *admit.Refusal {
	r := &admit.Refusal{Reason: admit.WaitTooLong, RetryAfter: max(wait, 0).Duration()}
	if g != nil {
		r.Detail = g.detail
	}
	return r
}

// head returns the call at the head of l, refusing on the way those whose
// deadline no longer leaves the server time to answer.
func (s *shaper) head(l *lane, now micros) *waiter {
	for it := l.waiting.Head(); it != nil; it = l.waiting.Head() {
		w := it.Value
		if now-s.draw.took <= s.lastChance(w) && now < w.deadline {
			return w
		}
		s.refuse(w, &admit.Refusal{Reason: admit.WaitTooLong, Detail: "no time is left for the server to answer"}, now)
	}
	return nil
}

// dropHopeless refuses l's calls that cannot wait until g expects a slot.
func (s *shaper) dropHopeless(l *lane, g *gate, now micros) {
	if g.soft || g.due <= l.earliest || len(l.slots) > 0 {
		return
	}
	due, r := g.due, tooLong(g, g.due-now)
	if due-now < store.Second || g.costly && l.key.units != "" {
		// Short waits come with every slot, too often to look at every call,
		// and a wait for the head's cost says nothing about the others.
		for it := l.waiting.Head(); it != nil && s.limit(it.Value) < g.due; it = l.waiting.Head() {
			s.refuse(it.Value, r, now)
		}
		return
	}
	l.earliest = forever
	for _, w := range slices.Collect(l.waiting.All()) {
		if limit := s.limit(w); limit < due {
			s.refuse(w, r, now)
		} else {
			l.earliest = min(l.earliest, limit)
		}
	}
}

// ring deals with a call that is running out of time.
func (w *waiter) ring(s *shaper, now micros) {
	l, limit := w.lane, s.limit(w)
	switch {
	case l.soft && !l.key.rush:
		s.move(w, s.rushLane(l))
		s.set(&w.alarm, max(limit, now+1), now, w)
	case now < limit:
		s.set(&w.alarm, limit, now, w)
	case s.link != nil && s.link.asking(l) && now < w.deadline:
		s.set(&w.alarm, now+5*store.Millisecond, now, w)
	default:
		// A slot may be due at this very instant.
		s.release(l, now)
		if g := s.obstacle(l, 0, now); g != nil && g.until <= now {
			s.open(g)
		}
		if s.pump(now); w.lane != nil {
			due, g := s.estimate(l, w, now)
			if g == nil {
				g = s.obstacle(l, 0, now)
			}
			s.refuse(w, tooLong(g, due-now), now)
		}
	}
}
