package shaper

import (
	"github.com/weir/weir/internal/store"
)

const (
	// tabSpan is how long a tab stays open. Its calls count as of its start,
	// which a limit's margin allows for.
	tabSpan = store.Millisecond
	maxTab  = 1024
)

// A tab lets calls that follow each other closely in one lane, with room to
// spare, be counted in the in-process store together rather than one by one.
// It repeats the last draw, so it must be closed before the next is prepared,
// and whenever something happens that could stop a call.
type tab struct {
	lane        *lane // nil: closed
	calls, room int
}

// openTab follows a draw that gave l a slot at once.
func (s *shaper) openTab(l *lane) {
	d, room := &s.draw, float64(maxTab)
	for i, m := range d.meters {
		switch c := &d.Counters[i]; {
		case m.brief() || m.unit != "":
			return
		case c.Kind == store.Stated:
			room = min(room, (c.Plan.Free-c.Used)/max(c.Cost, 1))
		case m.limit.Period == 0:
			return
		case c.Kind == store.Token:
			room = min(room, (c.Burst-c.Used)/c.Cost)
		case c.Kind == store.Leaky:
			// These are the slots that fall in one tick of the store's clock.
			room = min(room, (c.Count/float64(c.Period)-c.Used)/c.Cost)
		default:
			// A window may close while the tab is open.
			return
		}
	}
	if room >= 2 && l.key.units == "" {
		s.tab = tab{lane: l, room: s.rampRoom(l, int(room)-1)}
	}
}

// putOnTab fills in sl, if a call in l fits the open tab.
func (s *shaper) putOnTab(l *lane, sl *slot, now micros) bool {
	t, p := &s.tab, l.part
	if t.lane != l || t.calls >= t.room || now >= s.draw.began+tabSpan {
		return false
	}
	cost := float64(l.key.weight)
	for _, b := range l.budgets {
		// A reply may have tightened the plan since the tab was opened.
		if c := &b.counter; c.Used+max(cost, 1) > c.Plan.Free {
			return false
		}
	}
	for i, b := range l.budgets {
		b.counter.Used += cost
		sl.marks[i] = b.counter.Used
	}
	t.calls++
	p.out++
	p.seq++
	l.served = now
	sl.at, sl.seq, sl.round, sl.meters = now+s.offset, p.seq, p.backoff.Round, l.meters
	return true
}

// closeTab counts the tab's calls in the store.
func (s *shaper) closeTab() {
	calls, d := s.tab.calls, &s.draw
	if s.tab = (tab{}); calls == 0 {
		return
	}
	for i := range d.Counters {
		d.Counters[i].Adjust = nil
	}
	d.Want, d.Waste = calls, 0
	s.table.Exchange(&d.Exchange, d.Now)
	for i, m := range d.meters {
		m.counter.Used = d.Counters[i].Used
	}
}
