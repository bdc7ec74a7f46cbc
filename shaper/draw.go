package shaper

import (
	"github.com/weir/weir/internal/admit"
	"github.com/weir/weir/internal/store"
)

// A draw is the exchange under way. A shaper has one, and reuses it. While a
// shared store is working on it, nothing else may touch its Exchange.
type draw struct {
	store.Exchange
	lane   *lane
	meters []*meter // by counter index
	first  int      // the index of the lane's first budget
	slot   slot     // what all its slots have in common
	// borrowing says that the key's own limits are left out, since another lane
	// has a slot to lend.
	borrowing bool

	began micros // when the last exchange was set up
	took  micros // and how long it lasted
}

// soonest returns the latest slot that no limit delayed, on the store's clock.
func (d *draw) soonest() micros { return d.Now + d.Lead + store.Millisecond }

// savingUp reports whether the draw was refused for a cost that would soon be
// there, if cheaper calls did not take it first.
func (d *draw) savingUp() bool {
	if d.Bound < 0 {
		return false
	}
	c := &d.Counters[d.Bound]
	return c.Cost > 1 && c.Saving() > 0 && d.Due-d.Now <= c.Saving()
}

// pump grants all that can be granted now, or sets the link to asking.
func (s *shaper) pump(now micros) {
	if s.link != nil {
		s.link.wake(now)
		return
	}
	for s.queue.Len() > 0 {
		l, w := s.next(now)
		if l == nil {
			return
		}
		_, rank := l.want()
		s.prepare(l, w.permit.costs, 1, rank, now)
		s.table.Exchange(&s.draw.Exchange, now+s.offset)
		if s.absorb(now) > 0 {
			var sl slot
			s.fill(&sl, l, 0)
			s.grant(w, &sl, now)
		}
	}
}

// next returns the lane whose turn it is to draw, and its head. On the way it
// parks the lanes that a gate stops, and empties those behind an open circuit.
func (s *shaper) next(now micros) (*lane, *waiter) {
	for {
		s.trickle()
		it := s.queue.Next()
		if it == nil {
			if len(s.crowded) == 0 {
				return nil, nil
			}
			continue
		}
		l := it.Value.lane
		if _, r := s.barrier(l.part, now); r != nil {
			s.refuseBarred(l, r, now)
			continue
		}
		_, rank := l.want()
		g := s.obstacle(l, rank, now)
		if g == nil {
			if w := s.head(l, now); w == it.Value {
				return l, w
			}
			continue
		}
		if s.park(l, rank, g, now); g.keyWide && g.alarm.at != 0 && l.waiting.Len() > 0 {
			return s.outOfTurn(now)
		}
	}
}

// prepare sets the draw up to report l's news and ask for want slots.
func (s *shaper) prepare(l *lane, costs []admit.Cost, want, rank int, now micros) {
	s.closeTab()
	d, p := &s.draw, l.part
	d.lane, d.meters = l, append(d.meters[:0], l.meters...)
	if d.borrowing {
		d.meters = narrowOnly(d.meters)
	}
	d.first, d.began = len(d.meters), now
	for _, b := range l.budgets {
		d.meters = append(d.meters, &b.meter)
	}
	if p.pace != nil {
		p.pace.counter.Count = p.learned.At(now+s.offset, p.seq, !s.cfg.NoProbing)
		p.pace.counter.MinGap = minGap(p.pace.counter.Count)
		d.meters = append(d.meters, p.pace)
	}
	d.slot = slot{round: p.backoff.Round, meters: l.meters, leased: l.leases, costs: costs}
	if c, _ := s.barrier(p, now); c != nil {
		d.meters = append(d.meters, c.probe)
		d.slot.probe, want = c, min(want, 1)
	}

	d.Counters = d.Counters[:0]
	for _, m := range d.meters {
		d.Counters = append(d.Counters, m.counter)
		c := &d.Counters[len(d.Counters)-1]
		c.Cost, c.Unspaced = m.cost(costs), l.key.rush
		if m.zone != nil {
			c.Edge = m.edge(now+s.offset, s.reach())
		}
		if s.link != nil && m.limit.Period > 0 {
			// Part of the margin goes to a slot's way back from the store.
			c.Late -= min(s.link.trip.mean, c.Late/2)
		}
		m.counter.Adjust = nil
	}
	d.Partition, d.Want, d.Rank, d.Waited = p.id, want, rank, true
	d.Seq, d.Wasted, d.Waste = p.seq, p.wasted, p.waste
	p.wasted, p.waste = p.wasted+p.waste, 0
}

// reach returns how far ahead a draw may book a slot.
func (s *shaper) reach() micros {
	if s.link == nil {
		return 0
	}
	return s.slack() + s.draw.Lead + horizon + soon
}

// absorb takes in the draw's result, and returns how many slots it brought.
// The caller must use or waste each.
func (s *shaper) absorb(now micros) int {
	d, l := &s.draw, s.draw.lane
	p, n := l.part, len(d.Slots)
	d.lane = nil
	p.seq, p.wasted = d.Seq, d.Wasted
	p.out += n
	for i, m := range d.meters {
		m.counter.Used = d.Counters[i].Used
		if m.counter.Kind == store.Concurrent {
			m.counter.Held += float64(n)
		}
	}
	if d.slot.leased {
		p.leased += n
	}
	if n > 0 {
		s.queue.Served(&l.waiting)
		l.served, l.passed, l.nap = now, 0, nap{}
		s.dropClaim(l)
	} else if d.Passed || d.savingUp() {
		l.passed++
	}

	switch {
	case d.slot.probe != nil && (n > 0 || d.Bound == len(d.meters)-1):
		s.probeDrawn(d.slot.probe, n > 0, now)
	case d.Bound >= 0 && d.Want > 0 && !d.borrowing:
		s.bound(l, d.meters[d.Bound], now)
	}
	if p.learned.Lapsed(d.Now, p.seq, !s.cfg.NoProbing) {
		s.lapse(l)
	}
	return n
}

// bound shuts the gate of the meter that made l wait.
func (s *shaper) bound(l *lane, m *meter, now micros) {
	d, g := &s.draw, m.gateBefore(l)
	c := &d.Counters[d.Bound]
	if m.budget != nil {
		g.soft = c.Used+max(c.Cost, 1) <= c.Plan.Ceiling
	}
	if g.keyWide && len(d.Slots) > 0 && l.owed && g.alarm.at != 0 {
		// It drew out of turn, which must not put off the turn of the others.
		return
	}
	l.soft, g.costly = g.soft, c.Cost > 1 && c.Kind != store.Leaky && len(d.Slots) == 0
	g.until, g.due, g.rank = min(d.Back-s.offset, forever), d.Due-s.offset, d.Rank
	switch {
	case len(d.Slots) > 0:
		g.due, g.until = g.until, max(g.until+s.link.respite(), 1)
	case s.link == nil:
	case s.link.outdated(m, d.Bound):
		g.until = 1
	case !c.Wide:
		// Ask again when the wide limits will be booked up to this one's slot.
		g.until = min(g.until, max(g.due-d.booked(), now+soon/4))
	}
	s.rearm(g, now)
}

// fill makes sl the i'th slot of the draw, which was for l.
func (s *shaper) fill(sl *slot, l *lane, i int) {
	d := &s.draw
	later := float64(len(d.Slots) - 1 - i)
	*sl = d.slot
	sl.at, sl.seq = d.Slots[i], d.Seq-later
	for j := range l.budgets {
		c := &d.Counters[d.first+j]
		sl.marks[j] = c.Used - later*c.Cost
	}
}

// report has the store told l's news within the given time.
func (s *shaper) report(l *lane, within micros) {
	if s.link != nil {
		s.link.report(l, within)
	}
}
