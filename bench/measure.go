package main

import (
	"math"
	"runtime"
	"slices"
	"time"
)

type number interface{ ~int | ~int64 | ~float64 }

func ratio[A, B number](a A, b B) float64 { return float64(a) / float64(b) }

func percent[A, B number](part A, whole B) float64 { return 100 * ratio(part, whole) }

func millis(d time.Duration) float64 { return ratio(d, time.Millisecond) }

// quantile returns the least value that the share q of xs does not exceed, or
// NaN if there is none.
func quantile[T number](xs []T, q float64) float64 {
	if len(xs) == 0 {
		return math.NaN()
	}
	rank := int(math.Ceil(q * float64(len(xs))))
	return float64(slices.Sorted(slices.Values(xs))[max(rank, 1)-1])
}

func median[T number](xs []T) float64 { return quantile(xs, 0.5) }

// growth returns by how many percent the last third of xs exceeds the first.
func growth(xs []float64) float64 {
	third := len(xs) / 3
	return percent(median(xs[len(xs)-third:]), median(xs[:third])) - 100
}

// A timeline is the times at which things happened, in order.
type timeline []time.Time

// within returns the part from start on, for the given length.
func (tl timeline) within(start time.Time, length time.Duration) timeline {
	lo, _ := slices.BinarySearchFunc(tl, start, time.Time.Compare)
	hi, _ := slices.BinarySearchFunc(tl, start.Add(length), time.Time.Compare)
	return tl[lo:hi]
}

// busiestSecond returns the most events in any second, wherever it starts.
func (tl timeline) busiestSecond() (most int) {
	for _, start := range tl {
		most = max(most, len(tl.within(start, time.Second)))
	}
	return most
}

// quietestSecond returns the fewest events in any second between start and end.
func (tl timeline) quietestSecond(start, end time.Time) int {
	fewest := len(tl.within(start, time.Second))
	for _, event := range tl.within(start, max(0, end.Sub(start)-time.Second)) {
		fewest = min(fewest, len(tl.within(event.Add(1), time.Second)))
	}
	return fewest
}

// gaps returns the time from each event to the next.
func (tl timeline) gaps() (gaps []time.Duration) {
	for i := 1; i < len(tl); i++ {
		gaps = append(gaps, tl[i].Sub(tl[i-1]))
	}
	return gaps
}

// memory returns the bytes in live objects and in goroutines' stacks.
func memory() (heap, stacks float64) {
	runtime.GC()
	runtime.GC() // The first only moves a sync.Pool's contents aside.
	var m runtime.MemStats
	runtime.ReadMemStats(&m)
	return float64(m.HeapAlloc), float64(m.StackInuse)
}
