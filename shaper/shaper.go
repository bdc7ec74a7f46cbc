package shaper

import (
	"maps"
	"math"
	"sync"
	"time"

	"github.com/weir/weir/internal/admit"
	"github.com/weir/weir/internal/policy"
	"github.com/weir/weir/internal/store"
	"github.com/weir/weir/queue"
)

// A shaper runs one key. Its unexported methods need mu held, unless they say
// that they take it. Instants are on the process's clock, unless they are the
// store's (slots, plans, notes); offset is the difference.
type shaper struct {
	g   *Group
	cfg *admit.Config
	key string

	evicted bool
	offset  micros
	events  []admit.Event // to be delivered once mu is free

	queue      queue.Queue[*waiter]
	partitions map[string]*partition
	recent     *partition // the last one looked up, unless it is gone
	lanes      int
	meters     []*meter // the key's own limits
	routes     map[*admit.Route][]*meter
	crowded    []*gate // open, with lanes yet to be woken
	openings   int     // of crowded gates, so far
	claim      claim

	// A failure that the server reports opens fleet; one that may lie with
	// this replica's network opens own.
	fleet, own circuit
	pause      gate

	// Every call writes these. Here, as in a partition and a lane, such fields lie
	// together and away from those that it only reads, which spares cores that
	// take turns most of their cache misses.
	mu       sync.Mutex
	used     micros // when a call last arrived or ended
	inFlight int
	latency  average
	health   policy.Health
	tab      tab

	draw  draw
	table store.Table // the store, unless link is set
	link  *link
}

func newShaper(g *Group, key string) *shaper {
	s := &shaper{
		g: g, cfg: &g.cfg, key: key,
		offset:     micros(g.start.UnixMicro()),
		used:       g.now(),
		partitions: make(map[string]*partition),
		meters:     newMeters("key", g.cfg.Limits, nil),
		pause:      gate{constraint: admit.ByPause, detail: "paused by an operator", keyWide: true},
	}
	for _, m := range s.meters {
		m.gate.keyWide = m.unit == ""
	}
	s.fleet.scope, s.own.scope = "key", "replica."+g.replica
	s.draw.Key, s.draw.Replica = key, g.replica
	if g.cfg.Backend != nil {
		s.link = newLink(s)
	}
	return s
}

// unlock frees mu, and then delivers the events that arose under it.
func (s *shaper) unlock() {
	events := s.events
	if events != nil {
		s.events = nil
	}
	s.mu.Unlock()
	for _, e := range events {
		s.cfg.Observe(e)
	}
}

func (s *shaper) emit(e admit.Event) {
	if s.cfg.Observe != nil {
		e.Key = s.key
		s.events = append(s.events, e)
	}
}

// An alarm runs a function under a shaper's lock at an instant. Its zero value
// is unset. It may go off spuriously, when it is changed just as it fires.
type alarm struct {
	timer *time.Timer
	at    micros // 0: unset
}

// set makes a go off at the given instant. ring must be the same each time.
func (s *shaper) set(a *alarm, at, now micros, ring ringer) {
	if a.at == at {
		return
	}
	a.at = at
	if a.timer != nil {
		a.timer.Reset((at - now).Duration())
		return
	}
	a.timer = time.AfterFunc((at - now).Duration(), func() {
		s.mu.Lock()
		defer s.unlock()
		if a.at != 0 {
			a.at = 0
			now := s.g.now()
			ring.ring(s, now)
			s.pump(now)
		}
	})
}

// A ringer is what an alarm wakes.
type ringer interface{ ring(s *shaper, now micros) }

func (a *alarm) stop() {
	if a.at != 0 {
		a.at = 0
		a.timer.Stop()
	}
}

// An average tracks a span and its spread, as TCP does a round trip.
type average struct{ mean, spread micros }

func (a *average) add(d micros) {
	if a.mean == 0 {
		a.mean = d
		return
	}
	a.spread += (micros(math.Abs(float64(d-a.mean))) - a.spread) / 8
	a.mean += (d - a.mean) / 8
}

// high returns a span that few samples exceed.
func (a *average) high() micros { return a.mean*1.1 + 3*a.spread }

// allLanes yields every lane of every partition.
func (s *shaper) allLanes(yield func(*lane) bool) {
	for _, p := range s.partitions {
		for _, l := range p.lanes {
			if !yield(l) {
				return
			}
		}
	}
}

// sweep forgets idle lanes and partitions, and reports whether the whole key
// can go. Nothing goes while that would lift a hold or refill a limit.
func (s *shaper) sweep(now micros) (idle bool) {
	s.closeTab()
	if s.link != nil {
		s.link.forgetOwed()
	}
	before := len(s.partitions)
	for name, p := range s.partitions {
		for _, l := range p.lanes {
			if now-l.used > idleFor {
				s.dropIfEmpty(l)
			}
		}
		if len(p.lanes) == 0 && p.idle(now, s.offset) {
			delete(s.partitions, name)
			s.recent = nil
			if s.link != nil {
				delete(s.link.partitions, p.id)
			}
		}
	}
	if len(s.partitions) < before/2 {
		// A map never gives its memory back.
		s.partitions = maps.Collect(maps.All(s.partitions))
		if s.link != nil {
			s.link.partitions = maps.Collect(maps.All(s.link.partitions))
		}
	}
	busyUntil := max(s.table.Sweep(now+s.offset)-s.offset, s.pause.until, s.used+idleFor)
	return len(s.partitions) == 0 && now > busyUntil
}

// close takes mu and refuses all waiting calls. It returns a channel that is
// closed once the store has been told, or nil.
func (s *shaper) close() <-chan struct{} {
	s.mu.Lock()
	defer s.unlock()
	now := s.g.now()
	for l := range s.allLanes {
		s.refuseAll(l, &admit.Refusal{Reason: admit.Closed}, now)
	}
	if s.link == nil {
		return nil
	}
	return s.link.drain(now)
}
