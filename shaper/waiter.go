package shaper

import (
	"fmt"

	"github.com/weir/weir/internal/admit"
	"github.com/weir/weir/internal/store"
	"github.com/weir/weir/queue"
)

// A waiter is a call in the queue. It gets one decision: a permit or a refusal.
type waiter struct {
	item    queue.Item[*waiter]
	lane    *lane // nil once decided
	arrived micros
	// deadline is the caller's, and giveUp the end of MaxWait.
	deadline, giveUp micros
	alarm            alarm

	decided chan struct{}
	permit  Permit
	refusal *admit.Refusal
}

// admit lets c go at once, filling in p; or refuses it; or queues it.
func (s *shaper) admit(c *admit.Call, deadline, now micros, p *Permit) (*waiter, *admit.Refusal) {
	if s.g.closed.Load() {
		return nil, &admit.Refusal{Reason: admit.Closed}
	}
	part, r := s.partitionFor(c)
	if r != nil {
		return nil, r
	}
	s.used, part.used = now, now
	l := s.laneFor(part, c)
	l.used = now

	var w *waiter
	if r = s.screen(l, c, now); r == nil && !s.passAtOnce(l, c, now, p) {
		w, r = s.enqueue(l, c, deadline, now)
	}
	if r != nil && s.link != nil {
		s.link.doubt(l, now)
	} else if r != nil && l.waiting.Len() == 0 {
		s.reconsider(l)
	}
	s.pump(now)
	return w, r
}

// screen refuses a call that no amount of waiting would help.
func (s *shaper) screen(l *lane, c *admit.Call, now micros) *admit.Refusal {
	if len(c.Costs) > 0 {
		for _, m := range l.meters {
			if cost := m.cost(c.Costs); cost > m.capacity() {
				return &admit.Refusal{Reason: admit.CostTooHigh, Detail: fmt.Sprintf("%.0f %s can never fit %s", cost, unitName(m.unit), m.gate.detail)}
			}
		}
	}
	_, r := s.barrier(l.part, now)
	return r
}

// passAtOnce is the fast path: nobody is ahead, and a slot is there to take.
func (s *shaper) passAtOnce(l *lane, c *admit.Call, now micros, p *Permit) bool {
	var passed bool
	switch {
	case l.waiting.Len() > 0:
	case s.link != nil:
		passed = s.takeSpare(l, &p.slot, now)
	default:
		passed = s.putOnTab(l, &p.slot, now) || s.drawAtOnce(l, c, &p.slot, now)
	}
	if passed {
		s.issue(p, l, c.Costs, now)
	}
	return passed
}

// takeSpare fills in sl, if l has a slot from the shared store that is due.
func (s *shaper) takeSpare(l *lane, sl *slot, now micros) bool {
	if len(l.slots) == 0 {
		return false
	}
	next := &l.slots[0]
	if late := now + s.offset - next.at; late < 0 || late > l.shelfLife.fresh || next.owner != nil {
		return false
	}
	*sl = *next
	l.popSlot()
	return true
}

// drawAtOnce fills in sl, if the in-process store has a slot for c now.
func (s *shaper) drawAtOnce(l *lane, c *admit.Call, sl *slot, now micros) bool {
	if s.obstacle(l, 0, now) != nil {
		return false
	}
	s.prepare(l, c.Costs, 1, l.rank(c.Priority), now)
	s.draw.Waited = false
	s.table.Exchange(&s.draw.Exchange, now+s.offset)
	if s.absorb(now) == 0 {
		return false
	}
	s.fill(sl, l, 0)
	s.openTab(l)
	return true
}

func (s *shaper) enqueue(l *lane, c *admit.Call, deadline, now micros) (*waiter, *admit.Refusal) {
	w := &waiter{arrived: now, deadline: deadline, giveUp: forever}
	if c.MaxWait >= 0 {
		w.giveUp = now + store.Span(c.MaxWait)
	}
	w.item = queue.Item[*waiter]{Value: w, Priority: min(max(c.Priority, queue.Low), queue.High), Tenant: c.Tenant}
	if c.Tenant == "" {
		// Then one account's backlog cannot crowd the others out of the queue.
		w.item.Tenant = l.part.name
	}
	limit := s.limit(w)
	if limit <= now+s.slack() {
		l = s.rushLane(l)
	}
	if due, g := s.estimate(l, w, now); due > limit {
		return nil, tooLong(g, due-now)
	}
	if r := s.makeRoom(l, w, now); r != nil {
		return nil, r
	}

	w.decided = make(chan struct{})
	w.permit = Permit{method: c.Method, path: c.Path, slot: slot{costs: c.Costs}}
	s.join(l, w)
	if limit < forever {
		// The first ring is early, to leave time for passing a soft gate.
		s.set(&w.alarm, limit-min((limit-now)/2, store.Second), now, w)
	}
	if len(l.slots) > 0 {
		s.release(l, now)
	}
	return w, nil
}

// makeRoom sheds another call if the queue is too full for w to join l, or
// refuses w.
func (s *shaper) makeRoom(l *lane, w *waiter, now micros) *admit.Refusal {
	if s.queue.Len() < s.cfg.MaxQueue {
		return nil
	}
	if l.key.rush {
		// Shedding would only fail two calls instead of one.
		if g := s.obstacle(l, 0, now); g != nil {
			return tooLong(g, g.due-now)
		}
	}
	full := &admit.Refusal{Reason: admit.QueueFull, Detail: fmt.Sprintf("%d calls are waiting (MaxQueue)", s.queue.Len())}
	victim := s.queue.Victim(&l.waiting, w.item.Priority, w.item.Tenant)
	if victim == nil {
		return full
	}
	s.refuse(victim.Value, full, now)
	return nil
}

func (s *shaper) join(l *lane, w *waiter) {
	w.lane = l
	l.earliest = min(l.earliest, s.limit(w))
	s.queue.Push(&l.waiting, &w.item)
	l.tally(w, 1)
	if l.gate != nil && l.rank(w.item.Priority) > l.parkedAs {
		s.unpark(l)
	}
	s.settle(l)
}

// move puts w at the back of another lane.
func (s *shaper) move(w *waiter, to *lane) {
	from := w.lane
	s.queue.Remove(&w.item)
	from.tally(w, -1)
	s.join(to, w)
	s.left(from)
}

func (s *shaper) rushLane(l *lane) *lane {
	key := l.key
	key.rush = true
	rush := s.lane(l.part, key)
	rush.used = s.used
	return rush
}

// left tidies up after a call has left l.
func (s *shaper) left(l *lane) {
	if l.waiting.Len() == 0 {
		l.earliest = forever
		clear(l.queued)
		l.nap = nap{}
		s.dropClaim(l)
		s.unpark(l)
		if l.ticket {
			s.report(l, soon)
		}
	}
	s.settle(l)
	if s.queue.Len() == 0 {
		// No lane parks at a gate of the whole key, so none has stopped its alarm.
		s.pause.alarm.stop()
		for _, m := range s.meters {
			m.gate.alarm.stop()
		}
	}
}

// grant gives w the slot.
func (s *shaper) grant(w *waiter, sl *slot, now micros) {
	l, costs := w.lane, w.permit.costs
	w.permit.slot = *sl
	w.permit.waited = now - w.arrived
	s.issue(&w.permit, l, costs, now)
	s.queue.Take(&w.item)
	s.decide(w)
}

func (s *shaper) refuse(w *waiter, r *admit.Refusal, now micros) {
	if l := w.lane; len(w.permit.costs) > 0 && l.waiting.Head() == &w.item {
		s.reconsider(l)
	}
	w.refusal = r
	w.permit.waited = now - w.arrived
	s.queue.Remove(&w.item)
	s.decide(w)
}

func (s *shaper) decide(w *waiter) {
	l := w.lane
	w.lane = nil
	l.tally(w, -1)
	w.alarm.stop()
	close(w.decided)
	s.left(l)
}

// refuseAll empties l of calls and slots.
func (s *shaper) refuseAll(l *lane, r *admit.Refusal, now micros) {
	for it := l.waiting.Head(); it != nil; it = l.waiting.Head() {
		s.refuse(it.Value, r, now)
	}
	s.revoke(l)
}

// cancel takes mu and refuses w, whose context has ended. If w was granted a
// slot in the meantime, the slot is given back.
func (s *shaper) cancel(w *waiter) {
	s.mu.Lock()
	defer s.unlock()
	now, canceled := s.g.now(), &admit.Refusal{Reason: admit.Canceled}
	switch {
	case w.lane != nil:
		s.refuse(w, canceled, now)
	case w.refusal == nil:
		s.inFlight--
		s.waste(w.permit.lane, &w.permit.slot)
		w.permit, w.refusal = Permit{waited: w.permit.waited}, canceled
	}
	s.pump(now)
}
