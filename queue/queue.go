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

// lookahead is how many lanes Next compares. It keeps the work per call
// constant; with more lanes ready than this, turns lean toward one per lane.
const lookahead = 8

// A Queue holds items in lanes. Its zero value is empty and ready to use.
type Queue[T any] struct {
	len     int
	turns   turns
	ready   [classes]ring[Lane[T]] // unblocked lanes, by their highest class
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
	f.lane.turns.took(c, f.lane.count)
	f.lane.flows[c].moveToBack(&f.link)
	q.Remove(it)
}

// Next returns the item whose turn it is among the unblocked lanes, or nil.
func (q *Queue[T]) Next() *Item[T] {
	c := q.turns.pick(q.contenders())
	if c < 0 {
		return nil
	}
	var next *tenant[T]
	var lane *Lane[T]
	seen := 0
	for l := range q.ready[c].all {
		if t := l.flows[c].front().tenant; next == nil || t.round < next.round {
			next, lane = t, l
		}
		if seen++; seen == lookahead {
			break
		}
	}
	return lane.Head()
}

// Served counts a turn for l against the other unblocked lanes. It is apart
// from Take because a lane may be promised its slots before it uses them.
func (q *Queue[T]) Served(l *Lane[T]) {
	if l.listed != nil {
		c := highest(l.count[:])
		q.turns.took(c, q.contenders())
		q.tenants[c].reach(l.flows[c].front().tenant.round)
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
// of the given priority and tenant: the newest of the largest tenant in the
// lowest priority. It returns nil if that would be the newcomer itself.
func (q *Queue[T]) Victim(p Priority, tenant string) *Item[T] {
	for c := range p.class() + 1 {
		ts := &q.tenants[c]
		if ts.Len() == 0 {
			continue
		}
		if largest := ts.bySize[0]; c < p.class() || largest.items.len > ts.size(tenant)+1 {
			return largest.items.back()
		}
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
		if f := t.flowIn(l); f != nil {
			own = f.items.len
		}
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
