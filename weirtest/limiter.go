package weirtest

import (
	"cmp"
	"math/bits"
	"time"
)

// A limiter is one algorithm's accounts. Times are nanoseconds and all the
// arithmetic is exact, so a client right on the limit is never refused by
// rounding. Every method speaks as of the latest advance.
type limiter interface {
	advance(now int64) // now never decreases
	resize(limit int64)
	remaining() int64 // never negative
	take(n int64)     // n is from 1 to remaining

	untilNext() int64  // until a call would pass; only when none remain
	untilReset() int64 // see the Algorithm constants
	untilFull() int64  // until no past call counts any more
}

type fixedWindow struct {
	window, phase, limit int64

	end  int64 // of the current window
	left int64 // from now to end
	used int64
}

func (f *fixedWindow) advance(now int64) {
	elapsed := (now - f.phase) % f.window
	if elapsed < 0 {
		elapsed += f.window
	}
	f.left = f.window - elapsed
	if end := now + f.left; end != f.end {
		f.end, f.used = end, 0
	}
}

func (f *fixedWindow) resize(limit int64) { f.limit = limit }
func (f *fixedWindow) remaining() int64   { return max(0, f.limit-f.used) }
func (f *fixedWindow) take(n int64)       { f.used += n }
func (f *fixedWindow) untilNext() int64   { return f.left }
func (f *fixedWindow) untilReset() int64  { return f.left }
func (f *fixedWindow) untilFull() int64   { return f.left }

type slidingCounter struct {
	fixedWindow
	previous int64 // calls in the window just before this one
}

func (s *slidingCounter) advance(now int64) {
	end, used := s.end, s.used
	s.fixedWindow.advance(now)
	switch s.end {
	case end:
	case end + s.window:
		s.previous = used
	default:
		s.previous = 0
	}
}

func (s *slidingCounter) remaining() int64 {
	faded, _ := mulDiv(s.previous, s.window-s.left, 0, s.window)
	return max(0, s.limit-s.used-(s.previous-faded))
}

func (s *slidingCounter) untilNext() int64 {
	// A call fits once the older window weighs no more than the room beside it.
	older, room, gone := s.previous, s.limit-1-s.used, s.left
	if room < 0 { // not before this window is itself the older one
		older, room, gone = s.used, s.limit-1, s.left+s.window
	}
	early, _ := mulDiv(room, s.window, 0, older)
	return gone - early
}

func (s *slidingCounter) untilFull() int64 {
	if s.used > 0 {
		return s.left + s.window
	}
	return s.left
}

type slidingLog struct {
	window, limit int64

	now     int64
	entries []logEntry // unexpired, oldest first
	used    int64      // the sum of their calls
}

type logEntry struct{ expires, calls int64 }

func (l *slidingLog) advance(now int64) {
	l.now = now
	for len(l.entries) > 0 && l.entries[0].expires <= now {
		l.used -= l.entries[0].calls
		l.entries = l.entries[1:]
	}
}

func (l *slidingLog) resize(limit int64) { l.limit = limit }
func (l *slidingLog) remaining() int64   { return max(0, l.limit-l.used) }

func (l *slidingLog) take(n int64) {
	l.entries = append(l.entries, logEntry{expires: l.now + l.window, calls: n})
	l.used += n
}

func (l *slidingLog) untilNext() int64 {
	// After a cut in the limit, more than the oldest entry has to go.
	i := 0
	for used := l.used - l.entries[0].calls; used >= l.limit; used -= l.entries[i].calls {
		i++
	}
	return l.untilExpiry(i)
}

func (l *slidingLog) untilReset() int64 { return l.untilExpiry(0) }
func (l *slidingLog) untilFull() int64  { return l.untilExpiry(len(l.entries) - 1) }

func (l *slidingLog) untilExpiry(i int) int64 {
	if len(l.entries) == 0 {
		return 0
	}
	return l.entries[i].expires - l.now
}

type bucket struct {
	window, limit int64
	burst         int64 // zero: the size follows limit

	now      int64
	tokens   int64
	fraction int64 // of the next token, in parts of window; zero when full
}

func newBucket(window, limit, burst int64) *bucket {
	return &bucket{window: window, limit: limit, burst: burst, tokens: cmp.Or(burst, limit)}
}

func (b *bucket) size() int64 { return cmp.Or(b.burst, b.limit) }

func (b *bucket) advance(now int64) {
	if b.tokens < b.size() {
		var gained int64
		gained, b.fraction = mulDiv(now-b.now, b.limit, b.fraction, b.window)
		b.tokens += gained
		b.spill()
	}
	b.now = now
}

func (b *bucket) resize(limit int64) {
	b.limit = limit
	b.spill()
}

func (b *bucket) spill() {
	if b.tokens >= b.size() {
		b.tokens, b.fraction = b.size(), 0
	}
}

func (b *bucket) remaining() int64  { return b.tokens }
func (b *bucket) take(n int64)      { b.tokens -= n }
func (b *bucket) untilNext() int64  { return b.untilGained(1) }
func (b *bucket) untilReset() int64 { return b.untilFull() }
func (b *bucket) untilFull() int64  { return b.untilGained(b.size() - b.tokens) }

func (b *bucket) untilGained(n int64) int64 {
	if n == 0 {
		return 0
	}
	roundUp := b.limit - 1
	d, _ := mulDiv(n-1, b.window, b.window-b.fraction+roundUp, b.limit)
	return d
}

// maxQuotient is more than any count, and as a time it can be added to the clock.
const maxQuotient = int64(100 * 365 * 24 * time.Hour)

// mulDiv divides a*b+c by d in 128 bits, and caps the quotient at maxQuotient.
// No argument is negative.
func mulDiv(a, b, c, d int64) (quotient, remainder int64) {
	hi, lo := bits.Mul64(uint64(a), uint64(b))
	lo, carry := bits.Add64(lo, uint64(c), 0)
	if hi += carry; hi >= uint64(d) {
		return maxQuotient, 0
	}
	q, r := bits.Div64(hi, lo, uint64(d))
	return int64(min(q, uint64(maxQuotient))), int64(r)
}
