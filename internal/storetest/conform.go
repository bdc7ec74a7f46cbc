package storetest

import (
	"slices"
	"testing"

	"github.com/weir/weir/internal/store"
)

// Start is when every scenario begins: a midnight that no real clock has passed.
const Start = 4_102_444_800 * store.Second

const ms = store.Millisecond

// A Subject runs an exchange on one key at the given time.
type Subject func(x *store.Exchange, now store.Micros)

// Conform checks what every store must do. Each call of open returns an unused key.
func Conform(t *testing.T, open func(*testing.T) Subject) {
	for _, group := range [][]scenario{counting, sharing} {
		for _, sc := range group {
			t.Run(sc.name, func(t *testing.T) { sc.play(&stage{T: t, subject: open(t)}) })
		}
	}
}

type scenario struct {
	name string
	play func(*stage)
}

// A stage runs a scenario's exchanges. Its times are in ms since Start.
type stage struct {
	*testing.T
	subject Subject
	now     store.Micros
}

func (s *stage) at(now store.Micros) *stage {
	s.now = now
	return s
}

// do runs x with the given counters, and checks when its slots are.
func (s *stage) do(x store.Exchange, counters []store.Counter, slots ...store.Micros) store.Exchange {
	s.Helper()
	x.Counters = slices.Clone(counters)
	s.subject(&x, Start+s.now*ms)
	var got []store.Micros
	for _, at := range x.Slots {
		got = append(got, since(at))
	}
	if !slices.Equal(got, slots) {
		s.Fatalf("at %v ms, replica %q got slots at %v, want %v", s.now, x.Replica, got, slots)
	}
	return x
}

func since(at store.Micros) store.Micros { return (at - Start) / ms }

func expect[T comparable](s *stage, what string, got, want T) {
	s.Helper()
	if got != want {
		s.Fatalf("at %v ms, %s is %+v, want %+v", s.now, what, got, want)
	}
}

// ask wants n slots at once.
func ask(n int) store.Exchange { return store.Exchange{Replica: "a", Want: n} }

// book wants n slots ahead of time, or a ticket.
func book(replica string, n int) store.Exchange {
	return store.Exchange{Replica: replica, Want: n, Horizon: 200 * ms, Span: 20 * ms}
}

// perSecond returns a counter, in a slice to which others can be added.
func perSecond(kind store.Kind, count float64) []store.Counter {
	return []store.Counter{{Name: string('0' + rune(kind)), Kind: kind, Cost: 1, Count: count, Burst: count, Period: store.Second}}
}

// adjusted corrects the slot at Start.
func adjusted(c []store.Counter, units float64) []store.Counter {
	c = slices.Clone(c)
	c[0].Adjust = []store.Adjustment{{At: Start, Units: units}}
	return c
}

var counting = []scenario{
	{"a leaky bucket spaces slots", func(s *stage) {
		c := perSecond(store.Leaky, 100)
		s.do(book("a", 9), c, 0, 10, 20)
		expect(s, "due", since(s.at(29).do(ask(1), c).Due), 30)
		s.at(5000).do(ask(9), c, 5000)
	}},
	{"a leaky bucket makes up a bounded lateness", func(s *stage) {
		c := perSecond(store.Leaky, 100)
		c[0].Late = 4 * ms
		x := book("a", 2)
		x.Waited = true
		s.do(ask(1), c, 0)
		s.at(13).do(x, c, 13, 20)
		s.at(500).do(x, c, 500, 506)
	}},
	{"a token bucket starts full and refills no further", func(s *stage) {
		c := perSecond(store.Token, 4)
		s.do(ask(9), c, 0, 0, 0, 0)
		s.at(500).do(ask(9), c, 500, 500)
		s.at(9000).do(ask(9), c, 9000, 9000, 9000, 9000)
	}},
	{"a fixed window refills at its edge", func(s *stage) {
		c := perSecond(store.Fixed, 2)
		c[0].Edge = Start + 300*ms
		s.do(ask(9), c, 0, 0)
		expect(s, "due", since(s.at(299).do(ask(1), c).Due), 300)
		s.at(300).do(ask(9), c, 300, 300)
	}},
	{"a sliding log frees each slot a period later", func(s *stage) {
		c := perSecond(store.Log, 3)
		s.do(ask(1), c, 0)
		s.at(600).do(ask(9), c, 600, 600)
		s.at(1000).do(ask(9), c, 1000)
		expect(s, "due", since(s.do(ask(1), c).Due), 1600)
	}},
	{"a sliding counter weighs the last window", func(s *stage) {
		c := perSecond(store.Sliding, 4)
		s.do(ask(9), c, 0, 0, 0, 0)
		s.at(1500).do(ask(9), c, 1500, 1500)
		s.at(3000).do(ask(9), c, 3000, 3000, 3000, 3000)
	}},
	{"counters give all or nothing", func(s *stage) {
		both := append(perSecond(store.Log, 5), perSecond(store.Fixed, 2)...)
		s.do(ask(9), both, 0, 0)
		x := s.do(ask(1), both)
		expect(s, "the bound", x.Bound, 1)
		expect(s, "the other's use", x.Counters[0].Used, 2)
	}},
	{"editing a limit refills nothing", func(s *stage) {
		s.do(ask(9), perSecond(store.Fixed, 2), 0, 0)
		s.do(ask(9), perSecond(store.Fixed, 3), 0)
		halved := perSecond(store.Token, 2)
		halved[0].Burst = 4
		s.do(ask(9), perSecond(store.Token, 4), 0, 0, 0, 0)
		expect(s, "due", since(s.do(ask(1), halved).Due), 500)
	}},
	{"a far lower limit begins without a long silence, and going back refills nothing", func(s *stage) {
		high, low := perSecond(store.Token, 100), perSecond(store.Token, 1)
		high[0].Cost = 100
		s.do(ask(1), high, 0)
		expect(s, "due at the low rate", since(s.do(ask(1), low).Due), 1990)
		expect(s, "due at the high rate", since(s.do(ask(1), high).Due), 1000)
	}},
	{"a leaky bucket's wait shortens for a higher rate alone", func(s *stage) {
		s.do(ask(1), perSecond(store.Leaky, 2), 0)
		expect(s, "due", since(s.do(ask(1), perSecond(store.Leaky, 10)).Due), 100)
		expect(s, "due", since(s.do(ask(1), perSecond(store.Leaky, 2)).Due), 500)
	}},
	{"costs are settled", func(s *stage) {
		for _, kind := range []store.Kind{store.Token, store.Fixed, store.Log, store.Sliding} {
			c := perSecond(kind, 10)
			c[0].Cost = 4
			s.do(ask(9), c, 0, 0)
			s.do(ask(9), adjusted(c, -3), 0)
			expect(s, "use", s.do(ask(0), adjusted(c, 5)).Counters[0].Used, 14)
		}
	}},
	{"a refund does not go to a later window", func(s *stage) {
		c := perSecond(store.Fixed, 1)
		s.do(ask(1), c, 0)
		s.at(1000).do(ask(1), c, 1000)
		s.do(ask(1), adjusted(c, -1))
	}},
	{"an unused slot's refund does not add to a token bucket's burst", func(s *stage) {
		c := perSecond(store.Token, 4)
		unused := adjusted(c, -1)
		unused[0].Adjust[0].Unused = true
		s.do(ask(2), c, 0, 0)
		expect(s, "use", s.do(ask(0), unused).Counters[0].Used, 1)
		s.at(250).do(ask(9), c, 250, 250, 250, 250)
		expect(s, "due", since(s.do(ask(1), unused).Due), 500)
	}},
	{"spare slots are given only if due at once", func(s *stage) {
		x := book("a", 1)
		x.Spare = 2
		s.do(x, perSecond(store.Token, 10), 0, 0, 0)
		s.do(x, perSecond(store.Leaky, 100), 0)
	}},
	{"a stated budget goes freely, then spaced, then waits", func(s *stage) {
		c := perSecond(store.Stated, 0)
		c[0].Plan = store.Plan{Seq: 1, Free: 3, Ceiling: 5, Interval: 10 * ms, Resume: Start + 900*ms}
		c[0].Used = 1
		s.do(book("a", 9), c, 0, 0, 10, 20)
		plan := c[0].Plan
		c[0].Plan.Ceiling = 50
		x := s.at(100).do(book("b", 1), c)
		expect(s, "due", since(x.Due), 900)
		expect(s, "the plan", x.Counters[0].Plan, plan)
	}},
}
