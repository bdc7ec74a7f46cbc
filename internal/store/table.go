package store

import "maps"

// A Table holds the state of one key. Its zero value is ready to use. It is
// not safe for concurrent use, and has no clock: now is an argument.
type Table struct {
	epoch      int64
	note       Note
	partitions map[string]*partition
	counters   map[string]*tally

	tallies []*tally // those of the exchange under way, by counter index
}

type partition struct {
	epoch       int64
	note        Note
	hold        Micros
	seq, wasted float64
	expires     Micros
}

// Exchange runs x at now, a whole number of microseconds that never decreases.
func (t *Table) Exchange(x *Exchange, now Micros) {
	x.Result = Result{Now: now, Slots: x.Slots[:0], Bound: Unbound, Due: now, Back: now}
	void := x.Epoch < t.epoch
	t.epoch = max(t.epoch, x.Epoch)
	x.Epoch = t.epoch

	p := record(&t.partitions, x.Partition)
	current := t.mergeNotes(x, p) && !void
	if p.epoch < t.epoch {
		p.epoch, p.hold = t.epoch, 0
	}
	if x.Hold > 0 && !void && now+ceil(x.Hold) > p.hold {
		p.hold = now + ceil(x.Hold)
		x.News |= PartitionChanged
	}
	p.seq = max(p.seq, x.Seq)
	p.wasted = max(p.wasted, x.Wasted) + x.Waste

	t.tallies = t.tallies[:0]
	for i := range x.Counters {
		s := record(&t.counters, x.Counters[i].Name)
		t.tallies = append(t.tallies, s)
		s.merge(x, &x.Counters[i], p, void)
	}

	switch {
	case !current:
		x.Bound = Stale
	case p.hold > now+x.Lead:
		x.Bound, x.Due, x.Back = Held, p.hold, p.hold
	case x.Want > 0:
		t.draw(x)
		p.seq += float64(len(x.Slots))
	}

	p.expires = max(now, p.hold) + Memory
	x.Hold, x.Seq, x.Wasted = max(p.hold-now, 0), p.seq, p.wasted
	for i, s := range t.tallies {
		s.report(x, &x.Counters[i])
	}
}

// record returns m[name], making the map and the entry as needed.
func record[T any](m *map[string]*T, name string) *T {
	r := (*m)[name]
	if r == nil {
		if *m == nil {
			*m = make(map[string]*T)
		}
		r = new(T)
		(*m)[name] = r
	}
	return r
}

// mergeNotes reports whether the replica's notes were the current ones.
func (t *Table) mergeNotes(x *Exchange, p *partition) bool {
	if x.KeyNote.Gen > t.note.Gen {
		t.note = x.KeyNote
		x.News |= KeyChanged
	}
	if x.Note.Gen > p.note.Gen {
		p.note = x.Note
		x.News |= PartitionChanged
	}
	current := x.KeyNote == t.note && x.Note == p.note
	x.KeyNote, x.Note = t.note, p.note
	return current
}

// merge applies what the replica says about one counter.
func (s *tally) merge(x *Exchange, c *Counter, p *partition, void bool) {
	freed := false
	switch c.Kind {
	case Concurrent:
		before := s.used
		s.relet(x.Replica, c.Held, x.Now)
		freed = s.used < before
	case Stated:
		if s.epoch < x.Epoch {
			s.epoch, s.plan = x.Epoch, Plan{}
		}
		if !void && c.Plan.Supersedes(&s.plan) {
			if s.used == 0 && c.Used == 0 {
				// Slots granted before the budget was known drew on it too.
				s.used = (p.seq - c.Plan.Seq) * c.Cost
			}
			s.plan = c.Plan
		}
		s.used = max(s.used, c.Used)
	default:
		if c.Kind == Token {
			s.rebase(c, x.Now)
		}
		for _, a := range c.Adjust {
			s.adjust(c, a, x.Now)
			freed = freed || a.Units < 0
		}
	}
	// Others may be holding back for the cost that it was waiting for.
	if x.Leave && s.withdraw(x.Replica, x.Now) < x.Now && c.buildsUp() {
		freed = true
	}
	if freed && s.awaited(x.Replica, x.Now) {
		x.News |= Freed
	}
}

// report tells the replica where one counter stands after the draw.
func (s *tally) report(x *Exchange, c *Counter) {
	switch c.Kind {
	case Concurrent:
		s.relet(x.Replica, c.Held+c.Cost*float64(len(x.Slots)), x.Now)
		// Whoever stood behind this replica is asleep, and there is room left.
		if (len(x.Slots) > 0 || x.Leave) && s.used < c.Count && s.awaited(x.Replica, x.Now) {
			x.News |= Freed
		}
	case Stated:
		c.Plan = s.plan
	default:
	}
	c.Used = s.level(c, x.Now)
	s.expires = s.idleAt(c, x.Now)
	for i := range s.tickets {
		s.expires = max(s.expires, s.tickets[i].back+grace)
	}
}

// Sweep forgets what has expired, and returns when the last counter or hold
// that remains will have. Until then, dropping the table would refill a limit.
func (t *Table) Sweep(now Micros) (busyUntil Micros) {
	t.counters = unexpired(t.counters, func(s *tally) bool {
		busyUntil = max(busyUntil, s.expires)
		return s.expires > now
	})
	t.partitions = unexpired(t.partitions, func(p *partition) bool {
		busyUntil = max(busyUntil, p.hold)
		return p.expires > now
	})
	t.tallies = nil
	return busyUntil
}

// unexpired filters m into a new map, since a map never gives its memory back.
func unexpired[T any](m map[string]*T, live func(*T) bool) map[string]*T {
	before := len(m)
	maps.DeleteFunc(m, func(_ string, r *T) bool { return !live(r) })
	if len(m) == before {
		return m
	}
	return maps.Collect(maps.All(m))
}
