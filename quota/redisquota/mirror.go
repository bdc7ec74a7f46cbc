package redisquota

import (
	"maps"
	"math"
	"sync"
	"time"

	"github.com/weir/weir/internal/store"
)

const (
	// recent is the time over which a replica's part of the traffic is averaged.
	recent = 5 * store.Second
	// longestLine is about as far ahead as a shaper books. A bucket that owes
	// more has been charged for something else.
	longestLine = 250 * store.Millisecond
	// overlap is how much of the line that a replica has booked by itself lies,
	// on average, alongside what Redis has booked or put back when it returns.
	// Charging that again would leave a gap in the fleet's pace.
	overlap = 150 * store.Millisecond
	// sweepEvery is how often idle mirrors and counters are dropped.
	sweepEvery = time.Minute
)

type mirrorID struct{ key, replica string }

// A mirror is what one replica last heard from Redis about one key: enough to
// carry on without Redis, and to put back what Redis loses.
type mirror struct {
	expires time.Time // guarded by Store.mu

	mu    sync.Mutex // guards the rest; never held while Redis is asked
	swept store.Micros

	clock   store.Micros // Redis's, at heardAt
	heardAt time.Time

	seq        float64 // slots that the whole fleet has drawn for the key
	own, total float64 // recent slots: this replica's, and the fleet's
	replicas   int

	counters map[string]*memo

	share float64 // fixed for the length of an outage; 0 outside one
	local store.Table
}

// A memo is what a mirror knows of one counter.
type memo struct {
	born    store.Micros // tells Redis's record from one made after a loss
	heard   store.Balance
	share   float64 // at which the local table has counted since; 0: it has not
	expires store.Micros
}

// mirror returns the mirror for x, and why Redis is down if it is.
func (s *Store) mirror(x *store.Exchange) (m *mirror, down error) {
	life := store.Memory
	for i := range x.Counters {
		life = max(life, lifetime(&x.Counters[i]))
	}
	id, now := mirrorID{x.Key, x.Replica}, time.Now()

	s.mu.Lock()
	defer s.mu.Unlock()
	if m = s.mirrors[id]; m == nil {
		m = &mirror{clock: store.Micros(now.UnixMicro()), heardAt: now, counters: make(map[string]*memo)}
		s.mirrors[id] = m
	}
	if expires := now.Add(life.Duration()); expires.After(m.expires) {
		m.expires = expires
	}
	return m, s.down
}

// lifetime returns how long a draw on c can matter.
func lifetime(c *store.Counter) store.Micros { return 2*c.Period + store.Minute }

func (s *Store) dropIdleMirrors(now time.Time) {
	s.mu.Lock()
	defer s.mu.Unlock()
	before := len(s.mirrors)
	maps.DeleteFunc(s.mirrors, func(_ mirrorID, m *mirror) bool { return now.After(m.expires) })
	if len(s.mirrors) < before/2 {
		s.mirrors = maps.Collect(maps.All(s.mirrors)) // a map never gives its memory back
	}
}

// now returns the time on Redis's clock, as near as the mirror can tell.
func (m *mirror) now() store.Micros {
	return m.clock + store.Micros(time.Since(m.heardAt).Microseconds())
}

// unanswered reports whether Redis has yet to answer for this key.
func (m *mirror) unanswered() bool {
	m.mu.Lock()
	defer m.mu.Unlock()
	return m.replicas == 0
}

// hear notes an exchange that Redis answered.
func (m *mirror) hear(x *store.Exchange, seq float64, replicas int) {
	// The first answer, and the first after a loss or an outage, only sets the
	// mark from which the fleet's slots are counted.
	if own := float64(len(x.Slots)); m.replicas > 0 && m.share == 0 && seq >= m.seq+own {
		fade := math.Exp(-float64(max(x.Now-m.clock, 0) / recent))
		m.own, m.total = m.own*fade+own, m.total*fade+seq-m.seq
	}
	m.clock, m.heardAt = x.Now, time.Now()
	m.seq, m.replicas, m.share = seq, replicas, 0
	m.local.KeepCountersOnly()
	m.sweep(x.Now)
}

func (m *mirror) sweep(now store.Micros) {
	if math.Abs(float64(now-m.swept)) < float64(store.Span(sweepEvery)) {
		return
	}
	m.swept = now
	maps.DeleteFunc(m.counters, func(_ string, k *memo) bool { return k.expires < now })
	m.local.Sweep(now)
}

// memo returns what is known of c, which is in use at now.
func (m *mirror) memo(c *store.Counter, now store.Micros) *memo {
	k := m.counters[c.Name]
	if k == nil {
		k = new(memo)
		m.counters[c.Name] = k
	}
	k.expires = now + lifetime(c)
	return k
}

// record notes what Redis said of c.
func (m *mirror) record(c *store.Counter, born store.Micros, b store.Balance) {
	k := m.memo(c, b.AsOf)
	k.born, k.heard, k.share = born, b, 0
}

// estimate returns what the fleet has spent of c by now. Others went on booking
// a bucket's slots after this replica last heard: part says how much of the
// line that it saw then to count again for them.
func (m *mirror) estimate(k *memo, c *store.Counter, part float64, now store.Micros) store.Balance {
	b := k.heard
	if m.replicas > 1 && (c.Kind == store.Leaky || c.Kind == store.Token) {
		line := b.Used - max(c.Burst, c.Cost)
		b.Used += part * max(min(line, c.Count*float64(longestLine/c.Period)), 0)
	}
	return b.Aged(c, now)
}

// A claim is what a replica knows of a counter that Redis may not.
type claim struct {
	Born store.Micros `json:",omitzero"`
	// Known is what the record born then would hold now.
	Known     float64 `json:",omitzero"`
	KnownPrev float64 `json:",omitzero"`
	// Owed is what this replica drew during an outage.
	Owed     float64 `json:",omitzero"`
	OwedPrev float64 `json:",omitzero"`
}

func (m *mirror) claim(c *store.Counter, now store.Micros) claim {
	k := m.counters[c.Name]
	if k == nil {
		return claim{}
	}
	known := k.heard.Aged(c, now)
	if k.share == 0 {
		// Others have been booking in Redis too, though a steady line grows no longer.
		known.Used = min(m.estimate(k, c, 1, now).Used, k.heard.Used)
	}
	cl := claim{Born: k.born, Known: known.Used, KnownPrev: known.Prev}
	if k.share > 0 {
		scaled := scale(*c, k.share)
		local := m.local.Balance(&scaled, now)
		if c.Kind == store.Leaky && m.replicas > 1 {
			local.Used -= c.Count * float64(overlap/c.Period)
		}
		cl.Owed = math.Round(max(local.Used-known.Used, 0) * k.share)
		if c.Kind == store.Sliding {
			cl.OwedPrev = math.Round(max(local.Prev-known.Prev, 0) * k.share)
		}
	}
	return cl
}
