package shaper

import (
	"cmp"
	"context"
	"slices"

	"github.com/weir/weir/internal/admit"
	"github.com/weir/weir/internal/store"
)

const (
	// horizon is how far ahead slots are booked in a shared store. It bounds
	// what is lost when news is late, and how long an urgent call waits.
	horizon = 200 * store.Millisecond
	// soon is the span of one batch, and how long news waits to ride on a draw.
	soon = 20 * store.Millisecond

	maxBatch = 1024
	maxSpare = 2047
)

// A link connects a shaper to a shared store. One goroutine at a time makes
// its exchanges, so callers never wait on the store's client, and only while
// there are exchanges to make.
type link struct {
	s          *shaper
	partitions map[string]*partition // by id

	running bool
	freed   bool          // another replica has made room since the last exchange began
	drained chan struct{} // if set, closed when the goroutine stops

	owed       []*lane // awake and owed a turn, unless they have had it since
	briskUntil micros  // until then, batches are halved for a narrow limit's sake

	lender *lane  // the last to book slots,
	asked  micros // and when it asked for them

	dirty   []*lane // lanes with news, some perhaps told since
	flushAt micros  // when they must be told; 0: none
	flush   alarm

	leased map[*meter]*lane // a lane through which to renew each held meter
	renew  alarm

	epoch int64
	known bool // epoch has been heard from the store
	note  note
	trip  average
	heard micros // when the store last answered
	down  bool
}

func newLink(s *shaper) *link {
	return &link{s: s, partitions: make(map[string]*partition)}
}

// asking reports whether l is waiting for nothing but the store's answer, or the
// time that was allowed for that to arrive.
func (k *link) asking(l *lane) bool {
	if len(l.slots) > 0 {
		return l.slots[0].at <= l.soonest
	}
	return k.running && l.gate == nil && k.s.obstacle(l, 0, k.s.g.now()) == nil
}

func (k *link) report(l *lane, within micros) {
	if !l.dirty {
		l.dirty = true
		k.dirty = append(k.dirty, l)
	}
	if k.s.g.closed.Load() {
		within = 0
	}
	if at := k.s.g.now() + within; k.flushAt == 0 || at < k.flushAt {
		k.flushAt = at
	}
}

// doubt checks now and then on what a call was refused for, in case the notice
// that lifted it was lost.
func (k *link) doubt(l *lane, now micros) {
	if now-l.part.note.heard > store.Second {
		l.part.note.heard = now
		k.report(l, 0)
	}
}

// wake starts the goroutine if there is an exchange to make.
func (k *link) wake(now micros) {
	if k.running {
		return
	}
	if l, _ := k.s.next(now); l != nil || k.flushDue(now) {
		k.running = true
		go k.run()
	}
}

// flushDue reports whether news must go now, and sets the alarm if later.
func (k *link) flushDue(now micros) bool {
	for len(k.dirty) > 0 && !k.dirty[0].dirty {
		k.dirty = k.dirty[1:]
	}
	switch {
	case len(k.dirty) == 0:
		k.dirty, k.flushAt = nil, 0
		k.flush.stop()
	case now >= k.flushAt:
		return true
	default:
		k.s.set(&k.flush, k.flushAt, now, flusher{})
	}
	return false
}

// A flusher has nothing to do itself: every alarm ends in a pump.
type flusher struct{}

func (flusher) ring(*shaper, micros) {}

// ring renews the leases that live calls hold.
func (k *link) ring(s *shaper, now micros) {
	for m, l := range k.leased {
		if m.counter.Held > 0 {
			k.report(l, 0)
			s.set(&k.renew, now+store.Lease/3, now, k)
		}
	}
}

func (k *link) run() {
	s := k.s
	s.mu.Lock()
	defer s.unlock()
	for reported := false; ; {
		sent := s.g.now()
		l, w := s.next(sent)
		// Reports and draws alternate, so that neither starves the other.
		if k.flushDue(sent) && (l == nil || !l.dirty && !reported) {
			l, w = k.dirty[0], nil
		}
		if l == nil {
			break
		}
		reported = w == nil
		k.prepare(l, w, sent)
		s.unlock()
		err := s.cfg.Backend.Exchange(context.Background(), &s.draw.Exchange)
		now := s.g.now()
		s.mu.Lock()
		s.draw.took = now - sent
		if k.setHealth(err); err != nil {
			s.draw.lane = nil
			s.refuseAll(l, &admit.Refusal{Reason: admit.StoreUnavailable, Cause: err}, now)
			l.ticket, l.dirty = false, false
			continue
		}
		k.absorb(l, sent, now)
	}
	k.running = false
	if k.drained != nil {
		close(k.drained)
		k.drained = nil
	}
}

// prepare sets up a draw for l, whose head is w; or a report, if w is nil.
func (k *link) prepare(l *lane, w *waiter, now micros) {
	s, d := k.s, &k.s.draw
	want, rank := 0, 0
	costs := []admit.Cost{{N: l.key.weight}}
	if w != nil {
		want, rank = l.want()
		want, costs = s.rampRoom(l, min(want, maxBatch)), w.permit.costs
	}
	// A slot must still be fresh when a distant store's reply arrives.
	d.Lead, d.Horizon = micros(int64(max(k.trip.mean-maxLate/2, 0))), horizon
	var at micros
	if at, d.borrowing = k.lendable(l, w, now); d.borrowing {
		// With no horizon, the store grants that very instant or nothing.
		want, l.spare = 1, 0
		d.Lead, d.Horizon = micros(int64(at-s.offset-now-k.trip.mean)), 0
	}
	for _, b := range l.budgets {
		b.encode()
	}
	s.prepare(l, costs, want, rank, now)
	if d.More = false; l.key.units != "" {
		d.slot.owner, d.More = w, w != nil && l.waiting.Count(w.item.Priority) > 1
	}
	d.Span, d.Spare = soon, 0
	if now < k.briskUntil {
		d.Span /= 2
	}
	if want > 0 && d.slot.probe == nil {
		d.Spare = min(l.spare, s.rampRoom(l, want+l.spare)-want)
	}
	d.Waited = w != nil && (now > w.arrived+store.Millisecond || now-l.served < soon)
	d.Leave = l.ticket && l.waiting.Len() == 0
	d.Waiting = s.queue.Len()
	l.dirty, k.freed = false, false
	k.markWide(l)
	k.offer(l.part, now)
}

func (k *link) absorb(l *lane, sent, now micros) {
	s, d := k.s, &k.s.draw
	// The store read its clock between sent and now. Keeping the offset
	// wherever that allows lets the quickest exchange set it.
	if k.heard == 0 {
		s.offset = d.Now - now
	}
	s.offset = min(max(s.offset, d.Now-now), d.Now-sent)
	if k.heard = now; !d.Degraded {
		k.trip.add(min(now-sent, 2*k.trip.high()+soon))
	}

	hurried := now-l.served < maxLate
	alone := d.Seq == l.part.seq+float64(len(d.Slots))
	n := s.absorb(now)
	if d.Want > 0 || d.Leave {
		l.ticket = (n < d.Want || d.More) && d.Bound >= 0
	}
	if n > 0 {
		l.shelfLife, l.soonest = shelfLifeOf(d.meters), d.soonest()
	}
	switch {
	case d.borrowing:
		k.borrow(l, now)
	case n > 0:
		k.keep(l, now)
		k.planSpare(l, hurried)
		k.lender, k.asked = l, sent
		if alone {
			k.foresee(now)
		}
	}
	k.adopt(l, now)
	if !s.stillGood(l, &d.slot, now) {
		s.revoke(l)
	}
	s.release(l, now)
	k.owe(l, now)
	if l.ticket && l.waiting.Len() == 0 {
		k.report(l, soon)
	}
	k.trackLeases(l, now)
}

// keep adds the draw's slots to l's.
func (k *link) keep(l *lane, now micros) {
	s, d := k.s, &k.s.draw
	have := len(l.slots)
	l.slots = slices.Grow(l.slots, len(d.Slots))[:have+len(d.Slots)]
	for i := range d.Slots {
		sl := &l.slots[have+i]
		if s.fill(sl, l, i); i >= d.Want {
			sl.at = d.Slots[d.Want-1]
		}
	}
	// A call that must not wait learns only now that it would have to.
	if have == 0 && d.Bound >= 0 && !l.soft {
		due := l.slots[0].at - s.offset
		for it := l.waiting.Head(); it != nil && due > max(s.limit(it.Value), now+s.slack()); it = l.waiting.Head() {
			s.refuse(it.Value, tooLong(&d.meters[d.Bound].gate, due-now), now)
		}
	}
}

// planSpare lets a lane that is drawing in quick succession, far from any
// limit, draw ahead of its calls, so that most need no round trip.
func (k *link) planSpare(l *lane, hurried bool) {
	d := &k.s.draw
	free := d.Slots[len(d.Slots)-1] <= d.soonest() && len(d.Slots) == d.Want+d.Spare
	if hurried && free && !slices.ContainsFunc(l.meters, (*meter).brief) && !l.leases && l.key.units == "" && len(l.budgets) == 0 && l.part.pace == nil {
		l.spare = min(2*l.spare+1, maxSpare)
	} else {
		l.spare /= 2
	}
}

func (k *link) trackLeases(l *lane, now micros) {
	for _, m := range k.s.draw.meters {
		if m.counter.Held == 0 {
			delete(k.leased, m)
			continue
		}
		if k.leased == nil {
			k.leased = make(map[*meter]*lane)
		}
		k.leased[m] = l
	}
	if len(k.leased) == 0 {
		k.renew.stop()
	} else if k.renew.at == 0 {
		k.s.set(&k.renew, now+store.Lease/3, now, k)
	}
}

// respite returns how long after the draw's last slot to draw again. Usually
// that is negative, so that the next batch arrives as this one runs out. But if
// every call has its slot and the timeline is booked well ahead, there is time
// for their callers to come back and fill a whole batch.
func (k *link) respite() micros {
	d := &k.s.draw
	if len(d.Slots) < d.Want || d.More {
		return -k.trip.mean
	}
	booked := d.Slots[0] - d.Now - d.Lead
	wait := min(booked/2, soon)
	if replies := k.s.latency.high(); replies <= soon {
		wait = max(wait, min(replies, 3*booked))
	}
	return wait - k.trip.mean
}

// outdated reports whether m, the draw's i'th meter, changed while the store
// was answering, so that its refusal may no longer hold.
func (k *link) outdated(m *meter, i int) bool {
	c := &k.s.draw.Counters[i]
	return k.freed || m.counter.Held < c.Held || len(m.counter.Adjust) > 0
}

func (k *link) setHealth(err error) {
	down := err != nil || k.s.draw.Degraded
	switch {
	case down && !k.down:
		k.s.emit(admit.Event{Change: admit.StoreDown, Err: cmp.Or(err, k.s.draw.Cause)})
	case !down && k.down:
		k.s.emit(admit.Event{Change: admit.StoreUp})
	}
	k.down = down
}

// drain sends any news at once, and returns a channel that is closed when that
// is done, or nil if it is.
func (k *link) drain(now micros) <-chan struct{} {
	k.flushAt = now
	k.flush.stop()
	if k.wake(now); k.running {
		k.drained = make(chan struct{})
	}
	return k.drained
}
