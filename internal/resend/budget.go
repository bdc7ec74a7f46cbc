package resend

import (
	"strings"
	"sync"
	"sync/atomic"
	"time"
)

const (
	earnedBySuccess = 0.2
	refillTime      = 100 * time.Second
)

// A Budget bounds each key's retries, so that they cannot multiply the load on
// a failing server. It remembers only the keys that have spent some. It is safe
// for concurrent use.
type Budget struct {
	size    float64 // negative: no bound
	maxKeys int

	// owing is len(debts), so that successes need no lock while all is well.
	owing atomic.Int64

	mu    sync.Mutex
	debts map[string]*debt
	swept time.Time
}

type debt struct {
	spent float64
	at    time.Time
}

// NewBudget returns a Budget of size retries for each key, or of any number if
// size is negative. Once maxKeys keys are in debt, the others get no retries.
func NewBudget(size, maxKeys int) *Budget {
	return &Budget{size: float64(size), maxKeys: maxKeys}
}

// Spend takes one retry from the key, if it has one.
func (b *Budget) Spend(key string, now time.Time) bool {
	if b.size < 0 {
		return true
	}
	b.mu.Lock()
	defer b.mu.Unlock()
	b.sweepLocked(now)
	d := b.debts[key]
	if d == nil {
		if len(b.debts) >= b.maxKeys {
			return false
		}
		if b.debts == nil {
			b.debts = make(map[string]*debt)
		}
		d = &debt{at: now}
		b.debts[strings.Clone(key)] = d // the key may be a slice of a whole URL
		b.owing.Add(1)
	}
	if b.refill(d, now); d.spent+1 > b.size {
		return false
	}
	d.spent++
	return true
}

// Earn credits the key with a success.
func (b *Budget) Earn(key string, now time.Time) {
	if b.owing.Load() == 0 {
		return
	}
	b.mu.Lock()
	defer b.mu.Unlock()
	if d := b.debts[key]; d != nil {
		d.spent -= earnedBySuccess
		b.settleLocked(key, d, now)
	}
	b.sweepLocked(now)
}

func (b *Budget) refill(d *debt, now time.Time) {
	if elapsed := now.Sub(d.at); elapsed > 0 {
		d.spent -= b.size * elapsed.Seconds() / refillTime.Seconds()
		d.at = now
	}
	d.spent = max(d.spent, 0)
}

func (b *Budget) settleLocked(key string, d *debt, now time.Time) {
	if b.refill(d, now); d.spent > 0 {
		return
	}
	delete(b.debts, key)
	if b.owing.Add(-1) == 0 {
		b.debts = nil // a map never shrinks
	}
}

// sweepLocked forgets the debts that time has paid.
func (b *Budget) sweepLocked(now time.Time) {
	if now.Sub(b.swept) < refillTime/10 {
		return
	}
	b.swept = now
	for key, d := range b.debts {
		b.settleLocked(key, d, now)
	}
}
