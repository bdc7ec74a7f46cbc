package redisquota_test

import (
	"flag"
	"fmt"
	"math"
	"reflect"
	"slices"
	"testing"

	"github.com/redis/go-redis/v9"
	"pgregory.net/rapid"

	"github.com/weir/weir/internal/store"
	"github.com/weir/weir/internal/storetest"
)

func init() {
	// The same cases on every run, unless -rapid.seed asks for others.
	for name, value := range map[string]string{"rapid.seed": "1", "rapid.checks": "40", "rapid.nofailfile": "true"} {
		if err := flag.Set(name, value); err != nil {
			panic(err)
		}
	}
}

func oneOf[T any](t *rapid.T, label string, values ...T) T {
	return rapid.SampledFrom(values).Draw(t, label)
}

func anyCounter(t *rapid.T, i int) store.Counter {
	c := store.Counter{
		Name:   fmt.Sprint("counter", i),
		Kind:   store.Kind(rapid.IntRange(int(store.Leaky), int(store.Stated)).Draw(t, "kind")),
		Count:  oneOf(t, "count", 3.0, 7, 50, 1000, 3e6),
		Period: oneOf(t, "period", store.Second, 1010*store.Millisecond, 30*store.Millisecond, store.Minute),
		Late:   oneOf(t, "late", 0, 10*store.Millisecond),
		MinGap: oneOf[store.Micros](t, "gap", 0, 0, 333.3),
		Edge:   oneOf[store.Micros](t, "edge", 0, 12345),
	}
	c.Burst = oneOf(t, "burst", 3, c.Count)
	return c
}

func anyPlan(t *rapid.T, now store.Micros) store.Plan {
	free := oneOf(t, "free", 0.0, 4, 30)
	return store.Plan{
		Seq: float64(rapid.IntRange(1, 9).Draw(t, "seq")), Free: free, Ceiling: free + oneOf(t, "spread", 0.0, 5, 90),
		Interval: oneOf[store.Micros](t, "interval", 1e4/3.0, 1e5), Resume: now + oneOf(t, "resume", 0, store.Second),
		Drip: oneOf[store.Micros](t, "drip", 0, 5000), Gap: 1e5 / 7.0, Data: `{"a":"é/<\n"}`,
	}
}

// anyExchange returns the next exchange of a replica whose last one was last.
func anyExchange(t *rapid.T, last store.Exchange, counters []store.Counter, now store.Micros) store.Exchange {
	rarely := func(label string) bool { return rapid.IntRange(0, 15).Draw(t, label) == 7 }
	x := store.Exchange{
		Key: last.Key, Replica: last.Replica, Partition: last.Partition,
		Epoch: last.Epoch, KeyNote: last.KeyNote, Note: last.Note, Seq: last.Seq, Wasted: last.Wasted,
		Want: oneOf(t, "want", 1, 2, 5, 40, 0), Spare: oneOf(t, "spare", 0, 0, 9), Rank: oneOf(t, "rank", 0, 0, 1, -1),
		Waited: rapid.Bool().Draw(t, "waited"), Lead: oneOf[store.Micros](t, "lead", 0, 700),
		Horizon: oneOf(t, "horizon", 200*store.Millisecond, 200*store.Millisecond, 0), Span: 20 * store.Millisecond,
		Waste: oneOf(t, "waste", 0.0, 1),
	}
	x.Leave = x.Want == 0 && rapid.Bool().Draw(t, "leave")
	x.More = x.Want > 0 && rapid.Bool().Draw(t, "more")
	if rarely("hold") {
		x.Hold = oneOf[store.Micros](t, "for", 500.5, 3e4)
	}
	if rarely("epoch") && rarely("really") {
		x.Epoch++
	}
	for _, note := range []*store.Note{&x.KeyNote, &x.Note} {
		if rarely("note") {
			*note = store.Note{Gen: note.Gen + 1, Data: x.Replica + ` "said" \ é`}
		}
	}
	for _, c := range counters {
		if rarely("skip") {
			continue
		}
		c.Cost, c.Wide = oneOf(t, "cost", 1.0, 1, 3, 0), rarely("wide")
		if rarely("edit") {
			c.Count, c.Burst = 2*c.Count, 2*c.Burst
		}
		c.Held, c.Unspaced = oneOf(t, "held", 0.0, 1, 2), rarely("unspaced")
		if c.Kind == store.Stated && rapid.Bool().Draw(t, "plan") {
			c.Plan, c.Used = anyPlan(t, now), oneOf(t, "used", 0.0, 6)
		}
		if len(last.Slots) > 0 && rapid.Bool().Draw(t, "adjust") {
			c.Adjust = []store.Adjustment{{At: last.Slots[0], Units: oneOf(t, "units", -1.0, -4, 2), Unused: oneOf(t, "unused", false, true)}}
		}
		x.Counters = append(x.Counters, c)
	}
	return x
}

func TestRedisConforms(t *testing.T) {
	t.Parallel()
	onEachRedis(t, func(t *testing.T, client *redis.Client) {
		backend, keys := newStore(t, client, unhurried).Backend(), 0
		storetest.Conform(t, func(t *testing.T) storetest.Subject {
			keys++
			return pinned(t, client, backend, fmt.Sprint("key", keys))
		})
	})
}

func TestRedisAgreesWithTheTable(t *testing.T) {
	t.Parallel()
	onEachRedis(t, func(t *testing.T, client *redis.Client) {
		backend, runs := newStore(t, client, unhurried).Backend(), 0
		rapid.Check(t, func(t *rapid.T) {
			runs++
			key := fmt.Sprint("run", runs)
			replicas := []store.Exchange{{Key: key, Replica: "a"}, {Key: key, Replica: "B"}, {Key: key, Replica: "c", Partition: "p"}}
			var counters []store.Counter
			for i := range rapid.IntRange(1, 3).Draw(t, "counters") {
				counters = append(counters, anyCounter(t, i))
			}
			var table store.Table
			exchange, now := pinned(t, client, backend, key), storetest.Start
			for range 25 {
				now += oneOf[store.Micros](t, "pause", 0, 1, 900, 2e4, 16e4, 7e5, 11e6)
				last := &replicas[rapid.IntRange(0, 2).Draw(t, "replica")]
				got := anyExchange(t, *last, counters, now)
				want := got
				want.Counters = slices.Clone(got.Counters)

				exchange(&got, now)
				table.Exchange(&want, now)
				for i, c := range want.Counters {
					// Some processors round a product and a sum as one.
					if math.Abs(got.Counters[i].Used-c.Used) < 1e-6 {
						got.Counters[i].Used = c.Used
					}
				}
				if !reflect.DeepEqual(got, want) {
					t.Fatalf("Redis:\n%+v\nthe table:\n%+v", got, want)
				}
				*last = got
			}
		})
	})
}
