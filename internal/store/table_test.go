package store_test

import (
	"testing"

	"github.com/weir/weir/internal/store"
	"github.com/weir/weir/internal/storetest"
)

func TestTableConforms(t *testing.T) {
	storetest.Conform(t, func(*testing.T) storetest.Subject { return new(store.Table).Exchange })
}

func TestSweepKeepsWhatStillCounts(t *testing.T) {
	const start, hour = storetest.Start, 60 * store.Minute
	var table store.Table
	draw := func(now store.Micros) int {
		x := store.Exchange{Want: 1, Counters: []store.Counter{{Kind: store.Fixed, Cost: 1, Count: 1, Period: hour}}}
		table.Exchange(&x, now)
		return len(x.Slots)
	}
	draw(start)
	if busy := table.Sweep(start + hour - 1); busy != start+hour {
		t.Errorf("busy for %v, want an hour", (busy - start).Duration())
	}
	if draw(start+hour-1) != 0 {
		t.Error("the sweep refilled the window")
	}
	table.Sweep(start + 2*hour)
	if busy := table.Sweep(start + 2*hour); busy != 0 {
		t.Errorf("still busy until %v after everything expired", busy)
	}
}

func TestABalanceCarriesACountToAnotherTable(t *testing.T) {
	for kind := store.Leaky; kind <= store.Sliding; kind++ {
		c := store.Counter{Kind: kind, Cost: 2, Count: 8, Burst: 8, Period: store.Second}
		var from, to store.Table
		from.Exchange(&store.Exchange{Want: 3, Counters: []store.Counter{c}}, storetest.Start)
		b := from.Balance(&c, storetest.Start)
		to.Seed(&c, b)
		for _, later := range []store.Micros{0, store.Second / 8, store.Second * 3 / 2, 2 * store.Second} {
			now := storetest.Start + later
			want, got := store.Exchange{Counters: []store.Counter{c}}, store.Exchange{Counters: []store.Counter{c}}
			from.Exchange(&want, now)
			to.Exchange(&got, now)
			if used := want.Counters[0].Used; got.Counters[0].Used != used || b.Level(&c, now) != used {
				t.Errorf("kind %d after %v: seeded %v, aged %v, want %v", kind, later.Duration(), got.Counters[0].Used, b.Level(&c, now), used)
			}
		}
	}
}
