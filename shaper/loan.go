package shaper

import (
	"slices"

	"github.com/weir/weir/internal/store"
)

// An urgent call takes the next booked slot of its own lane. In another lane it
// would have to wait for all that are booked, so it borrows one instead: the
// slot already covers the key's limits, and the store is asked only for the rest.

// lendable returns the time of a slot that w, the head of l, may borrow.
func (k *link) lendable(l *lane, w *waiter, now micros) (at micros, ok bool) {
	s, from := k.s, k.lender
	if w == nil || from == nil || k.down || len(l.slots) > 0 || len(s.meters) == 0 {
		return 0, false
	}
	// A slot asked for while w was waiting is the lower priority's rightful turn.
	head := from.waiting.Head()
	if head == nil || head.Priority >= w.item.Priority || w.arrived < k.asked || from.lent >= starving {
		return 0, false
	}
	if c, _ := s.barrier(l.part, now); c != nil || l.key.weight != from.key.weight || l.key.units+from.key.units != "" {
		return 0, false
	}
	i := from.slotFrom(now + s.offset + k.trip.mean)
	if i < 0 {
		return 0, false
	}
	return from.slots[i].at, true
}

// slotFrom returns the index of l's first slot from the given instant on, or -1.
func (l *lane) slotFrom(at micros) int {
	return slices.IndexFunc(l.slots, func(sl slot) bool { return sl.at >= at && sl.probe == nil })
}

// borrow joins the slot just drawn for l to one of the lender's.
func (k *link) borrow(l *lane, now micros) {
	s, from := k.s, k.lender
	if len(s.draw.Slots) == 0 {
		// An ordinary draw follows, which takes a place in the store's line.
		k.lender = nil
		return
	}
	var sl slot
	s.fill(&sl, l, 0)
	i := from.slotFrom(sl.at - store.Millisecond)
	if i < 0 || from.slots[i].at > sl.at+k.trip.mean+maxLate/2 {
		// It was used or revoked while the store was answering.
		sl.meters, k.lender = narrowOnly(slices.Clone(sl.meters)), nil
		s.waste(l, &sl)
		return
	}
	lent := from.slots[i]
	from.slots = slices.Delete(from.slots, i, i+1)
	from.lent++
	lent.meters = narrowOnly(slices.Clone(lent.meters))
	s.waste(from, &lent)
	s.release(from, now)
	sl.at = lent.at
	l.slots = append(l.slots, sl)
}

// narrowOnly removes the limits that every call of the key draws on.
func narrowOnly(meters []*meter) []*meter {
	return slices.DeleteFunc(meters, func(m *meter) bool { return m.gate.keyWide })
}
