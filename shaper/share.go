package shaper

import (
	"github.com/weir/weir/internal/policy"
	"github.com/weir/weir/internal/store"
)

// A note is this replica's copy of shared policy state.
type note struct {
	store.Note
	// changed says that the state has moved on from Data. However often it
	// does so before the next exchange, that makes one generation.
	changed bool
	heard   micros
}

func (n *note) propose(data string) {
	n.Note, n.changed = store.Note{Gen: n.Gen + 1, Data: data}, false
}

// replacedBy reports whether the store's note takes the place of n, and if so
// makes it. A change made here during the exchange then loses to it, as it
// would have in the store.
func (n *note) replacedBy(stored store.Note) bool {
	if stored == n.Note || stored.Gen < n.Gen {
		return false
	}
	n.Note, n.changed = stored, false
	return true
}

// share tells the fleet that the partition's note has changed.
func (s *shaper) share(l *lane) {
	l.part.note.changed = true
	s.report(l, 0)
}

// offer adds what this replica knows of the key and of p to the draw.
func (k *link) offer(p *partition, now micros) {
	s, d := k.s, &k.s.draw
	if k.note.changed {
		state := policy.Decode[policy.KeyNote](k.note.Data)
		state.Circuit = s.fleet.Circuit
		k.note.propose(policy.Encode(state))
	}
	if p.note.changed {
		p.note.propose(policy.Encode(policy.Note{Backoff: p.backoff, Pace: p.learned, Circuit: p.circuit.Circuit, Budgets: p.listings()}))
	}
	d.Epoch, d.KeyNote, d.Note, d.Hold = k.epoch, k.note.Note, p.note.Note, 0
	if p.holdNews {
		d.Hold, p.holdNews = max(p.hold.until-now, 0), false
	}
}

// adopt takes in what the fleet knows, from the draw that was made for l.
func (k *link) adopt(l *lane, now micros) {
	s, d, p := k.s, &k.s.draw, l.part
	p.note.heard = now
	if d.Epoch > k.epoch {
		s.forget(k.known)
		k.epoch = d.Epoch
	}
	k.known = true
	if k.note.replacedBy(d.KeyNote) {
		s.adoptKeyNote(policy.Decode[policy.KeyNote](d.KeyNote.Data), now)
	}
	for i, b := range l.budgets {
		b.adopt(&d.Counters[d.first+i].Plan)
	}
	if p.note.replacedBy(d.Note) {
		s.adoptNote(l, policy.Decode[policy.Note](d.Note.Data), now)
	}
	switch until := d.Now + d.Hold - s.offset; {
	case d.Hold > 0 && until > max(p.hold.until, now):
		s.hold(p, until, now)
	case p.hold.until > max(until, now)+horizon:
		// The store has lost it.
		p.holdNews = true
		k.report(l, 0)
	}
}

func (s *shaper) adoptKeyNote(n policy.KeyNote, now micros) {
	s.setCircuit(&s.fleet, n.Circuit, now)
	s.open(&s.pause)
	if until := n.Paused - s.offset; until > now {
		s.shut(&s.pause, until, now)
		for l := range s.allLanes {
			s.revoke(l)
			s.dropHopeless(l, &s.pause, now)
		}
	}
}

func (s *shaper) adoptNote(l *lane, n policy.Note, now micros) {
	p := l.part
	newRound := n.Backoff.Round != p.backoff.Round
	if p.backoff = n.Backoff; newRound {
		s.beginRound(p)
	}
	s.setPace(p, n.Pace)
	s.setCircuit(&p.circuit, n.Circuit, now)
	if missing := s.adoptListings(p, n.Budgets, now); missing {
		s.share(l)
	}
}

// forget drops whatever makes calls wait, as an operator asked. A replica that
// has only now met the store has nothing from before the request.
func (s *shaper) forget(known bool) {
	if !known {
		return
	}
	s.setCircuit(&s.own, policy.Circuit{}, s.g.now())
	for _, p := range s.partitions {
		p.holdNews, p.note.heard = false, 0
		s.open(&p.hold)
		for _, b := range p.budgets {
			b.state, b.counter.Plan = policy.Budget{}, store.Plan{}
			s.openBudget(b)
		}
	}
}

// stillGood reports whether slots drawn as sl may be used, given all that was
// learned while the store was answering.
func (s *shaper) stillGood(l *lane, sl *slot, now micros) bool {
	p := l.part
	if s.g.closed.Load() || sl.round != p.backoff.Round || p.hold.until > now || s.pause.until > now {
		return false
	}
	for _, c := range s.circuits(p) {
		if c.Until != 0 && (now+s.offset < c.Until || len(l.slots) > 0 && l.slots[0].probe == nil) {
			return false
		}
	}
	return true
}

// notice takes mu and acts on another replica's news.
func (s *shaper) notice(n store.Notice) {
	s.mu.Lock()
	defer s.unlock()
	k := s.link
	// Only an exchange would show an idle key that an outage is over.
	if n.Key == "" && s.queue.Len() == 0 && !k.down {
		return
	}
	p := k.partitions[n.Partition]
	if n.News&store.Freed != 0 {
		k.freed = true
		s.openLimits(p)
	}
	switch {
	case n.Key == "":
		for l := range s.allLanes {
			for g := range l.gates {
				if g.rank != absolute {
					s.open(g)
				}
			}
		}
		for _, p := range s.partitions {
			k.refresh(p, false)
		}
		if k.down {
			k.refreshKey()
		}
	case p != nil && n.News&^store.Freed != 0:
		k.refresh(p, true)
	case n.News&store.KeyChanged != 0:
		k.refreshKey()
	}
	s.pump(s.g.now())
}

// openLimits opens the gates of the limits that p's calls draw on. If p is nil,
// those are the ones that partitions share.
func (s *shaper) openLimits(p *partition) {
	openAll := func(meters []*meter) {
		for _, m := range meters {
			s.open(&m.gate)
		}
	}
	openAll(s.meters)
	for _, meters := range s.routes {
		openAll(meters)
	}
	if p != nil {
		openAll(p.meters)
	}
}

// refreshKey asks the store about the key, through any of its partitions.
func (k *link) refreshKey() {
	for _, p := range k.partitions {
		k.refresh(p, true)
		return
	}
}

// refresh asks the store about p, if calls wait there or always is set.
func (k *link) refresh(p *partition, always bool) {
	for _, l := range p.lanes {
		if always || l.waiting.Len() > 0 {
			k.report(l, 0)
			return
		}
	}
	if always {
		k.report(k.s.lane(p, laneKey{weight: 1}), 0)
	}
}
