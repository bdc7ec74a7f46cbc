package store

// A Balance sums up what a counter has spent, so that the count can go on in
// another store. It is empty for Concurrent and Stated counters, whose state
// every exchange restates.
type Balance struct {
	AsOf       Micros
	Used, Prev float64 // Prev (Sliding): in the window before
	End        Micros  // Fixed and Sliding: when Used's window closes
}

// Aged returns what is left of b at now if nothing more is drawn from c.
func (b Balance) Aged(c *Counter, now Micros) Balance {
	aged := Balance{AsOf: now}
	switch c.Kind {
	case Leaky, Token:
		aged.Used = max(b.Used-float64(max(now-b.AsOf, 0)/c.interval()), 0)
	case Fixed, Sliding:
		s := tally{prev: b.Prev, used: b.Used, end: b.End}
		aged.Prev, aged.Used, aged.End = s.window(c, now)
	case Log:
		if now < b.AsOf+c.Period {
			aged.Used = b.Used
		}
	case Concurrent, Stated:
	}
	return aged
}

// Level returns the units of b that count against c's limit at now.
func (b Balance) Level(c *Counter, now Micros) float64 {
	if b = b.Aged(c, now); c.Kind != Sliding {
		return b.Used
	}
	s := tally{prev: b.Prev, used: b.Used, end: b.End}
	return s.level(c, now)
}

// Balance returns what c has spent at now.
func (t *Table) Balance(c *Counter, now Micros) Balance {
	s := record(&t.counters, c.Name)
	b := Balance{AsOf: now, Used: s.used, Prev: s.prev, End: s.end}
	if c.Kind != Fixed && c.Kind != Sliding {
		b.Used = s.level(c, now)
	}
	return b.Aged(c, now)
}

// KeepCountersOnly forgets notes and holds, once another store has taken over.
func (t *Table) KeepCountersOnly() { t.note, t.partitions = Note{}, nil }

// Seed starts c afresh from b.
func (t *Table) Seed(c *Counter, b Balance) {
	s := record(&t.counters, c.Name)
	if *s = (tally{prev: b.Prev, end: b.End}); b.Used > 0 {
		s.take(c, b.AsOf, b.Used, false)
	}
}
