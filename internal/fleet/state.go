package fleet

import (
	"context"
	"encoding/json"
	"fmt"
	"maps"
	"slices"

	"github.com/redis/go-redis/v9"

	"github.com/weir/weir/internal/store"
)

// State is what Redis holds for one key. Its instants are on the key's clock.
type State struct {
	Key        string
	Now        store.Micros
	Epoch      int64
	Note       store.Note
	Granted    float64 // slots since the record was made
	Replicas   []Replica
	Partitions []Partition
	Counters   []Counter
}

// A Replica has used the key within the last minute.
type Replica struct {
	ID      string
	Seen    store.Micros
	Waiting int // calls in its queue, as of Seen
}

// A Partition is one account's part of a key's state.
type Partition struct {
	ID          string
	Note        store.Note
	Hold        store.Micros // from Now; 0: none
	Seq, Wasted float64
}

// A Counter is a limit as its last user stated it. Name, Kind, Count, Period,
// Plan and Used are set.
type Counter = store.Counter

// record has the fields of a key's, a partition's or a counter's hash.
type record struct {
	Note   string  `redis:"note"`
	Gen    int64   `redis:"gen"`
	Epoch  int64   `redis:"epoch"`
	Seq    float64 `redis:"seq"`
	Clock  float64 `redis:"clock"`
	Wall   float64 `redis:"wall"`
	Hold   float64 `redis:"hold"`
	Wasted float64 `redis:"wasted"`

	Kind   uint8   `redis:"kind"`
	Count  float64 `redis:"count"`
	Period float64 `redis:"period"`
	Level  float64 `redis:"level"`
	Seen   float64 `redis:"seen"`
	Used   float64 `redis:"used"`
	Prev   float64 `redis:"prev"`
	Ends   float64 `redis:"ends"`
	State  string  `redis:"state"`
}

// Read returns the state of e's key, partitions and counters. What has expired
// since it was listed is left out; a key that Redis lacks reads as unused.
func (f *Fleet) Read(ctx context.Context, e Entry) (State, error) {
	name, pipe := f.layout.Record(e.Key), f.client.Pipeline()
	hashes := []*redis.MapStringStringCmd{pipe.HGetAll(ctx, name)}
	for _, id := range e.Partitions {
		hashes = append(hashes, pipe.HGetAll(ctx, name+PartitionSuffix+id))
	}
	for _, counter := range e.Counters {
		hashes = append(hashes, pipe.HGetAll(ctx, name+CounterSuffix+counter))
	}
	replicas := pipe.HGetAll(ctx, name+ReplicasSuffix)
	// A script, so that in a Cluster the time is that of the key's own node.
	clock := pipe.Eval(ctx, `local t = redis.call('TIME') return t[1] * 1000000 + t[2]`, []string{name})
	if _, err := pipe.Exec(ctx); err != nil {
		return State{}, err
	}
	wall, err := clock.Int64()
	records := make([]record, len(hashes))
	for i := 0; err == nil && i < len(hashes); i++ {
		err = hashes[i].Scan(&records[i])
	}
	if err != nil {
		return State{}, fmt.Errorf("key %q: %w", e.Key, err)
	}

	key := records[0]
	s := State{
		Key: e.Key, Now: store.Micros(max(float64(wall), key.Clock+max(float64(wall)-key.Wall, 0))),
		Epoch: key.Epoch, Note: store.Note{Gen: key.Gen, Data: key.Note}, Granted: key.Seq,
	}
	s.addReplicas(replicas.Val())
	for i, r := range records[1:] {
		switch {
		case len(hashes[1+i].Val()) == 0:
		case i < len(e.Partitions):
			s.addPartition(e.Partitions[i], r)
		default:
			s.addCounter(e.Counters[i-len(e.Partitions)], r)
		}
	}
	return s, nil
}

func (s *State) addReplicas(listed map[string]string) {
	for _, id := range slices.Sorted(maps.Keys(listed)) {
		r := Replica{ID: id}
		if _, err := fmt.Sscan(listed[id], &r.Seen, &r.Waiting); err == nil && s.Now-r.Seen <= store.Minute {
			s.Replicas = append(s.Replicas, r)
		}
	}
}

func (s *State) addPartition(id string, r record) {
	p := Partition{ID: id, Note: store.Note{Gen: r.Gen, Data: r.Note}, Seq: r.Seq, Wasted: r.Wasted}
	if r.Epoch >= s.Epoch {
		p.Hold = max(store.Micros(r.Hold)-s.Now, 0)
	}
	s.Partitions = append(s.Partitions, p)
}

func (s *State) addCounter(name string, r record) {
	c := Counter{Name: name, Kind: store.Kind(r.Kind), Count: r.Count, Period: store.Micros(r.Period), Used: r.Level}
	b := store.Balance{AsOf: store.Micros(r.Seen), Used: r.Level}
	switch c.Kind {
	case store.Stated:
		if r.Epoch < s.Epoch || json.Unmarshal([]byte(r.State), &c.Plan) != nil {
			c.Plan = store.Plan{}
		}
	case store.Concurrent:
		if s.Now-b.AsOf >= store.Lease {
			c.Used = 0
		}
	case store.Fixed, store.Sliding:
		b.Used, b.Prev, b.End = r.Used, r.Prev, store.Micros(r.Ends)
		c.Edge = b.End
		fallthrough
	default:
		c.Used = b.Level(&c, s.Now)
	}
	s.Counters = append(s.Counters, c)
}
