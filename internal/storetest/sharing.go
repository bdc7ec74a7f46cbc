package storetest

import "github.com/weir/weir/internal/store"

var sharing = []scenario{
	{"replicas share one timeline", func(s *stage) {
		c := perSecond(store.Leaky, 20)
		s.do(book("a", 1), c, 0)
		s.do(book("b", 1), c, 50)
		expect(s, "seq", s.do(book("a", 1), c, 100).Seq, 3)
	}},
	{"a batch that begins in reach is served whole", func(s *stage) {
		c := perSecond(store.Leaky, 100)
		s.do(book("a", 9), adjusted(c, 20), 200, 210, 220)
	}},
	{"the older ticket goes first", func(s *stage) {
		c := perSecond(store.Leaky, 1)
		s.do(book("a", 1), c, 0)
		expect(s, "b's return", since(s.at(1).do(book("b", 1), c).Back), 900)
		expect(s, "a's return", since(s.at(2).do(book("a", 1), c).Back), 1900)
		s.at(850).do(book("c", 1), c)
		s.at(900).do(book("b", 1), c, 1000)
		s.at(1900).do(book("a", 1), c, 2000)
	}},
	{"a higher rank passes older tickets", func(s *stage) {
		c, urgent := perSecond(store.Leaky, 1), book("urgent", 1)
		urgent.Rank = 1
		s.do(book("a", 1), c, 0)
		s.do(book("a", 1), c)
		s.at(500).do(urgent, c)
		expect(s, "passed", s.at(900).do(book("a", 1), c).Passed, true)
		s.do(urgent, c, 1000)
	}},
	{"a ticket lapses or is given up", func(s *stage) {
		c, leave := perSecond(store.Leaky, 1), book("leaver", 0)
		leave.Leave = true
		s.do(book("a", 1), c, 0)
		s.do(book("dead", 1), c)
		s.at(1100).do(book("a", 1), c, 1100)
		s.do(book("leaver", 1), c)
		s.do(leave, c)
		s.at(2000).do(book("a", 1), c, 2100)
	}},
	{"a narrow counter does not book a wide one ahead", func(s *stage) {
		both := append(perSecond(store.Leaky, 100), perSecond(store.Token, 10)...)
		both[0].Wide, both[1].Burst = true, 1
		s.do(book("a", 1), both, 0)
		s.do(book("a", 1), both)
		s.do(book("a", 1), both[:1], 10)
	}},
	{"a release is news to those who wait", func(s *stage) {
		c := perSecond(store.Concurrent, 2)
		s.do(book("a", 9), c, 0, 0)
		s.do(book("b", 1), c)
		c[0].Held = 1
		expect(s, "news", s.do(book("a", 0), c).News, store.Freed)
		s.do(book("b", 9), perSecond(store.Concurrent, 2), 0)
	}},
	{"a lease lasts while it is renewed", func(s *stage) {
		c, held := perSecond(store.Concurrent, 1), perSecond(store.Concurrent, 1)
		held[0].Held = 1
		s.do(book("a", 1), c, 0)
		s.at(9000).do(book("a", 0), held)
		s.at(18999).do(book("b", 1), c)
		s.at(19000).do(book("b", 1), c, 19000)
	}},
	{"a hold stops its partition alone and only grows", func(s *stage) {
		expect(s, "news", s.do(store.Exchange{Hold: 500 * ms}, nil).News, store.PartitionChanged)
		x := s.at(100).do(store.Exchange{Hold: ms, Want: 1}, nil)
		expect(s, "the bound", x.Bound, store.Held)
		expect(s, "the hold", x.Hold, 400*ms)
		s.do(store.Exchange{Partition: "other", Want: 1}, nil, 100)
		s.at(500).do(ask(1), nil, 500)
	}},
	{"the first note of a generation wins", func(s *stage) {
		first, second := store.Note{Gen: 1, Data: "first"}, store.Note{Gen: 1, Data: "second"}
		x := s.do(store.Exchange{KeyNote: first, Note: first}, nil)
		expect(s, "news", x.News, store.KeyChanged|store.PartitionChanged)
		x = s.do(store.Exchange{KeyNote: first, Note: second, Want: 1}, nil)
		expect(s, "the bound", x.Bound, store.Stale)
		expect(s, "the note", x.Note, first)
		expect(s, "news", s.do(x, nil, 0).News, 0)
	}},
	{"a new epoch voids holds and plans", func(s *stage) {
		c := perSecond(store.Stated, 0)
		c[0].Plan = store.Plan{Seq: 1, Resume: Start + store.Minute}
		old := store.Exchange{Hold: store.Minute, Want: 1}
		s.do(old, c)
		s.do(store.Exchange{Epoch: 1, Want: 1}, perSecond(store.Stated, 0), 0)
		x := s.do(old, c)
		expect(s, "the epoch", x.Epoch, 1)
		expect(s, "the hold", x.Hold, 0)
		expect(s, "the plan", x.Counters[0].Plan, store.Plan{})
	}},
}
