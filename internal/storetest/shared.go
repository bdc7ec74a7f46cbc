// Package storetest helps to test against the store protocol.
package storetest

import (
	"context"
	"maps"
	"slices"
	"sync"
	"sync/atomic"
	"time"

	"github.com/weir/weir/internal/store"
)

// Shared is an in-memory store for several Transports. It answers as Redis
// does at a fraction of the cost, so long simulations of a fleet stay quick.
// Its zero value is ready to use.
type Shared struct {
	// Latency is the time that an exchange or a notice takes each way.
	Latency time.Duration
	// Exchanges counts the exchanges so far.
	Exchanges atomic.Int64

	mu       sync.Mutex
	tables   map[string]*store.Table
	watchers map[int]func(store.Notice)
	watched  int
}

// Backend makes s a quota.Store.
func (s *Shared) Backend() store.Backend { return s }

// Exchange implements [store.Backend].
func (s *Shared) Exchange(_ context.Context, x *store.Exchange) error {
	s.Exchanges.Add(1)
	time.Sleep(s.Latency)

	s.mu.Lock()
	if s.tables[x.Key] == nil {
		if s.tables == nil {
			s.tables = make(map[string]*store.Table)
		}
		s.tables[x.Key] = new(store.Table)
	}
	s.tables[x.Key].Exchange(x, store.Micros(time.Now().UnixMicro()))
	var watchers []func(store.Notice)
	if x.News != 0 {
		for _, id := range slices.Sorted(maps.Keys(s.watchers)) {
			watchers = append(watchers, s.watchers[id])
		}
	}
	s.mu.Unlock()

	time.Sleep(s.Latency)
	for _, f := range watchers {
		f(store.Notice{Key: x.Key, Partition: x.Partition, Replica: x.Replica, News: x.News})
	}
	return nil
}

// Watch implements [store.Backend].
func (s *Shared) Watch(f func(store.Notice)) (stop func()) {
	s.mu.Lock()
	defer s.mu.Unlock()
	if s.watchers == nil {
		s.watchers = make(map[int]func(store.Notice))
	}
	s.watched++
	id := s.watched
	s.watchers[id] = f
	return func() {
		s.mu.Lock()
		defer s.mu.Unlock()
		delete(s.watchers, id)
	}
}
