// Package queue is weir's waiting room. Most programs need only its
// [Priority].
//
// Items wait in lanes, one for each set of things that can block them. A
// blocked lane holds up no other. Among the rest, priority decides and then
// tenants take turns. The package has no clock, no lock and no I/O.
package queue

import (
	"container/heap"
	"iter"
)

// lookahead is how many lanes, and how many tenants, Next compares. It keeps
// the work per call constant.
const lookahead = 8

// detours is how many turns in a row go to other lanes before the first in line
// may go a round early.
const detours = 3

// A Queue holds items in lanes. Its zero value is empty and ready to use.
type Queue[T any] struct {
	len     int
	turns   turns
	ready   [classes]ring[Lane[T]] // unblocked lanes, by their highest class
	passed  [classes]int           // turns in a row that went past the first of those
	tenants [classes]tenants[T]
}

// A Lane holds items that are blocked together. Its zero value is empty and
// unblocked. A lane belongs to one Queue.
type Lane[T any] struct {
	link    link[Lane[T]]
	listed  *ring[Lane[T]] // the ring that link is in, if any
	blocked bool
	turns   turns
	count   [classes]int
	flows   [classes]ring[flow[T]]
}

// An Item is one place in a Queue. Its fields must not change while it waits.
type Item[T any] struct {
	Value    T
	Priority Priority
	Tenant   string

	flow             *flow[T]
	inFlow, inTenant link[Item[T]]
}

// A flow is one tenant's items of one class in one lane, oldest first.
type flow[T any] struct {
	link   link[flow[T]]
	lane   *Lane[T]
	tenant *tenant[T]
	items  ring[Item[T]]
	satOut bool // it let its last turn in the lane go by
}

// Len returns the number of items in all lanes.
func (q *Queue[T]) Len() int { return q.len }

// Push adds it to l.
func (q *Queue[T]) Push(l *Lane[T], it *Item[T]) {
	c := it.Priority.class()
	t := q.tenants[c].join(it.Tenant)
	f := t.flowIn(l)
	if f == nil {
		f = t.open(l)
		l.flows[c].pushBack(&f.link, f)
	}
	it.flow = f
	f.items.pushBack(&it.inFlow, it)
	t.items.pushBack(&it.inTenant, it)
	if t.fullest == nil || f.items.len > t.fullest.items.len {
		t.fullest = f
	}
	heap.Fix(&q.tenants[c], t.index)
	l.count[c]++
	q.len++
	q.relist(l)
}

// Remove takes it out without using its tenant's turn.
func (q *Queue[T]) Remove(it *Item[T]) {
	c, f := it.Priority.class(), it.flow
	l, t := f.lane, f.tenant
	it.flow = nil
	if f.items.remove(&it.inFlow); f.items.len == 0 {
		l.flows[c].remove(&f.link)
		t.close(f)
	}
	t.items.remove(&it.inTenant)
	q.tenants[c].shrunk(t)
	l.count[c]--
	q.len--
	q.relist(l)
}

// Take removes it and counts that as a turn for its priority and tenant.
func (q *Queue[T]) Take(it *Item[T]) {
	c, f := it.Priority.class(), it.flow
	q.tenants[c].charge(f.tenant)
	l := f.lane
	l.turns.took(c, l.count)
	l.flows[c].moveToBack(&f.link)
	f.satOut = false
	q.Remove(it)
	l.skipServed(c)
}

// skipServed passes over the tenant whose turn it is in l, if its turns in other
// lanes have put it ahead of the last one served. It never does so twice
// running, or a tenant that is busy elsewhere would starve here.
func (l *Lane[T]) skipServed(c int) {
	flows := &l.flows[c]
	if flows.len < 2 {
		return
	}
	if f := flows.front(); !f.satOut && f.tenant.round > flows.back().tenant.round {
		f.satOut = true
		flows.moveToBack(&f.link)
	}
}

// Next returns the item whose turn it is among the unblocked lanes, or nil.
func (q *Queue[T]) Next() *Item[T] {
	c := q.turns.pick(q.contenders())
	if c < 0 {
		return nil
	}
	var next *flow[T]
	seen := 0
	for l := range q.ready[c].all {
		if f := l.flows[c].front(); next == nil || f.tenant.round < next.tenant.round {
			next = f
		}
		if seen++; seen == lookahead {
			break
		}
	}
	next = q.overdue(c, next)
	// A lane that is served in batches can end each one halfway through a round,
	// and would then be owed the next for ever.
	if first := q.ready[c].front(); q.passed[c] >= detours && first.flows[c].front().tenant.round <= next.tenant.round+1 {
		return first.Head()
	}
	return next.lane.Head()
}

// overdue returns an unblocked flow of class c whose tenant has had fewer turns
// than f's, or else f. Going by the lanes alone, a tenant would gain by
// spreading its items over many.
func (q *Queue[T]) overdue(c int, f *flow[T]) *flow[T] {
	if q.ready[c].len == 1 {
		return f
	}
	ts := &q.tenants[c]
	for range min(lookahead, ts.Len()) {
		ts.search %= ts.Len()
		if t := ts.bySize[ts.search]; t.round < f.tenant.round {
			for _, it := range [...]*Item[T]{t.items.front(), t.items.back()} {
				if it.flow.lane.listed == &q.ready[c] {
					return it.flow
				}
			}
		}
		ts.search++
	}
	return f
}

// Served counts a turn for l against the other unblocked lanes. It is apart
// from Take because a lane may be promised its slots before it uses them.
func (q *Queue[T]) Served(l *Lane[T]) {
	if l.listed != nil {
		c := highest(l.count[:])
		q.turns.took(c, q.contenders())
		q.tenants[c].reach(q.overdue(c, l.flows[c].front()).tenant.round)
		if q.passed[c]++; l == l.listed.front() {
			q.passed[c] = 0
		}
		l.listed.moveToBack(&l.link)
	}
}

func (q *Queue[T]) contenders() (n [classes]int) {
	for c := range n {
		n[c] = q.ready[c].len
	}
	return n
}

// SetBlocked says whether Next must pass over l.
func (q *Queue[T]) SetBlocked(l *Lane[T], blocked bool) {
	l.blocked = blocked
	q.relist(l)
}

func (q *Queue[T]) relist(l *Lane[T]) {
	var want *ring[Lane[T]]
	if c := highest(l.count[:]); c >= 0 && !l.blocked {
		want = &q.ready[c]
	}
	if want == l.listed {
		return
	}
	if l.listed != nil {
		l.listed.remove(&l.link)
	}
	if l.listed = want; want != nil {
		want.pushBack(&l.link, l)
	}
}

// Victim returns the item that should leave a full queue to make room for one
// in l of the given priority and tenant: in the lowest priority, the largest
// tenant's newest in the lane where it has most. It returns nil if that would
// be the newcomer itself.
func (q *Queue[T]) Victim(l *Lane[T], p Priority, tenant string) *Item[T] {
	for c := range p.class() + 1 {
		ts := &q.tenants[c]
		if ts.Len() == 0 {
			continue
		}
		if largest := ts.bySize[0]; c < p.class() || largest.items.len > ts.size(tenant)+1 {
			return largest.backlog().items.back()
		}
	}
	if t := q.tenants[p.class()].byName[tenant]; t != nil && t.backlog().items.len > t.sizeIn(l)+1 {
		return t.backlog().items.back()
	}
	return nil
}

// Ahead estimates how many of l's items would go before a new one of the given
// priority and tenant.
func (q *Queue[T]) Ahead(l *Lane[T], p Priority, tenant string) int {
	c := p.class()
	own, others := 0, l.flows[c].len
	if t := q.tenants[c].byName[tenant]; t != nil {
		if f := t.flowIn(l); f != nil {
			own, others = f.items.len, others-1
		}
	}
	ahead := min(l.count[c], own+(own+1)*others)
	higher := 0
	for _, n := range l.count[c+1:] {
		higher += n
	}
	return ahead + min(higher, (ahead+1)*patience)
}

// Rivals estimates how many items of other unblocked lanes would go before a new
// one in l, of the given priority and tenant. It errs low: it looks at a few
// lanes only, and of those at the ones that counts accepts.
func (q *Queue[T]) Rivals(l *Lane[T], p Priority, tenant string, counts func(T) bool) int {
	c, own := p.class(), 0
	t := q.tenants[c].byName[tenant]
	if t != nil {
		own = t.sizeIn(l)
	}
	equal, higher := 0, 0
	for class := c; class < classes; class++ {
		seen := 0
		for o := range q.ready[class].all {
			if seen++; seen > lookahead {
				break
			}
			switch f := o.flows[class].front(); {
			case o == l || !counts(f.items.front().Value):
			case class > c:
				higher += o.count[class]
			case f.tenant == t || f.tenant.items.len == f.items.len:
				// A tenant that waits in several lanes has one turn for them all.
				equal += min(f.items.len, own)
			}
		}
	}
	return equal + min(higher, (own+equal)*patience)
}

// Len returns the number of items in l.
func (l *Lane[T]) Len() int { return l.count[0] + l.count[1] + l.count[2] }

// Count returns the number of items of priority p in l.
func (l *Lane[T]) Count(p Priority) int { return l.count[p.class()] }

// Head returns the item whose turn it is in l, or nil.
func (l *Lane[T]) Head() *Item[T] {
	c := l.turns.pick(l.count)
	if c < 0 {
		return nil
	}
	return l.flows[c].front().items.front()
}

// All yields l's items, each tenant's oldest first. The queue must not change
// meanwhile.
func (l *Lane[T]) All() iter.Seq[T] {
	return func(yield func(T) bool) {
		for c := range l.flows {
			for f := range l.flows[c].all {
				for it := range f.items.all {
					if !yield(it.Value) {
						return
					}
				}
			}
		}
	}
}
