package shaper

import (
	"fmt"
	"math"
	"slices"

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
	*p = Permit{method: c.Method, path: c.Path}

	var w *waiter
	if r = s.screen(l, c, now); r == nil && !s.passAtOnce(l, c, now, p) {
		w, r = s.enqueue(l, c, deadline, now)
	}
	if r != nil && s.link != nil {
		s.link.doubt(l, now)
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
	if l.waiting.Len() > 0 {
		return false
	}
	if s.link != nil {
		if len(l.slots) == 0 {
			return false
		}
		sl := &l.slots[0]
		if late := now + s.offset - sl.at; late < 0 || late > s.draw.tolerance || sl.owner != nil {
			return false
		}
		p.slot = *sl
		l.popSlot()
		s.issue(p, l, c.Costs, now)
		return true
	}
	if s.obstacle(l, 0, now) != nil {
		return false
	}
	s.prepare(l, c.Costs, 1, l.rank(c.Priority), now)
	s.draw.Waited = false
	s.table.Exchange(&s.draw.Exchange, now+s.offset)
	granted := s.absorb(now) > 0
	if granted {
		s.fill(&p.slot, l, 0)
		s.issue(p, l, c.Costs, now)
	}
	return granted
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
	if r := s.makeRoom(w, now); r != nil {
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

// makeRoom sheds another call for w if the queue is full, or refuses w.
func (s *shaper) makeRoom(w *waiter, now micros) *admit.Refusal {
	if s.queue.Len() < s.cfg.MaxQueue {
		return nil
	}
	full := &admit.Refusal{Reason: admit.QueueFull, Detail: fmt.Sprintf("%d calls are waiting (MaxQueue)", s.queue.Len())}
	victim := s.queue.Victim(w.item.Priority, w.item.Tenant)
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
	if l.gate != nil && l.rank(w.item.Priority) > l.gate.rank {
		s.unpark(l)
	}
	s.settle(l)
}

// move puts w at the back of another lane.
func (s *shaper) move(w *waiter, to *lane) {
	from := w.lane
	s.queue.Remove(&w.item)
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
		s.unpark(l)
		if l.ticket {
			s.report(l, soon)
		}
	}
	s.settle(l)
	if s.queue.Len() == 0 {
		for g := range s.armed {
			s.disarm(g)
		}
	}
}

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
	return min(max(w.deadline-s.latency.high(), w.arrived+s.slack()), w.deadline)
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
	s.gates(l, func(g *gate) bool {
		if !g.soft && g.due > due && g.stops(l.rank(w.item.Priority), now) {
			due, cause = g.due, g
		}
		return true
	})
	first := due
	for _, m := range l.meters {
		c := &m.counter
		if m.unit != "" || c.Kind == store.Concurrent || c.Kind != store.Leaky && m.gate.until <= now {
			continue
		}
		periods := float64(ahead) * float64(l.key.weight) / c.Count
		if c.Kind != store.Leaky && c.Kind != store.Token {
			periods = math.Floor(periods)
		}
		if t := max(first, m.gate.due) + micros(periods)*c.Period; t > due {
			due, cause = t, &m.gate
		}
	}
	return due, cause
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
	r := tooLong(g, g.due-now)
	if g.due-now < store.Second {
		// Short waits come with every slot, too often to look at every call.
		for it := l.waiting.Head(); it != nil && s.limit(it.Value) < g.due; it = l.waiting.Head() {
			s.refuse(it.Value, r, now)
		}
		return
	}
	l.earliest = forever
	for _, w := range slices.Collect(l.waiting.All()) {
		if limit := s.limit(w); limit < g.due {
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
	l := w.lane
	if l.key.units != "" && l.gate != nil && l.gate.rank != absolute && l.waiting.Head() == &w.item {
		// The gate was shut for this call's cost, and the next may fit.
		s.open(l.gate)
	}
	w.refusal = r
	w.permit.waited = now - w.arrived
	s.queue.Remove(&w.item)
	s.decide(w)
}

func (s *shaper) decide(w *waiter) {
	l := w.lane
	w.lane = nil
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
