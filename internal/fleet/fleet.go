package fleet

import (
	"cmp"
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"maps"
	"slices"
	"strings"
	"sync"
	"time"

	"github.com/redis/go-redis/v9"

	"github.com/weir/weir/internal/store"
)

// A Fleet is the state under one prefix. It touches nothing else in Redis.
type Fleet struct {
	client redis.UniversalClient
	layout Layout
}

// New returns the fleet under a prefix, as [NewLayout] reads it.
func New(client redis.UniversalClient, prefix string) (*Fleet, error) {
	layout, err := NewLayout(prefix)
	if err != nil {
		return nil, err
	}
	return &Fleet{client, layout}, nil
}

// An Entry names a key, and the partitions and counters found for it, in order.
type Entry struct {
	Key                  string
	Partitions, Counters []string
}

var globEscaper = strings.NewReplacer(`\`, `\\`, `*`, `\*`, `?`, `\?`, `[`, `\[`, `]`, `\]`)

// List returns every key in order, from one SCAN of each master.
func (f *Fleet) List(ctx context.Context) ([]Entry, error) {
	var mu sync.Mutex // a Cluster's masters are scanned at once
	start, entries := f.layout.root+":{", make(map[string]Entry)
	scan := func(ctx context.Context, node redis.Cmdable) error {
		names := node.Scan(ctx, 0, globEscaper.Replace(start)+"*", 1000).Iterator()
		for name := range names.Vals(ctx) {
			mu.Lock()
			addName(entries, strings.TrimPrefix(name, start))
			mu.Unlock()
		}
		return names.Err()
	}
	var err error
	if cluster, ok := f.client.(*redis.ClusterClient); ok {
		err = cluster.ForEachMaster(ctx, func(ctx context.Context, node *redis.Client) error { return scan(ctx, node) })
	} else {
		err = scan(ctx, f.client)
	}
	if err != nil {
		return nil, err
	}
	list := slices.SortedFunc(maps.Values(entries), func(a, b Entry) int { return cmp.Compare(a.Key, b.Key) })
	for i, e := range list {
		// SCAN may repeat a name.
		list[i].Partitions = slices.Compact(slices.Sorted(slices.Values(e.Partitions)))
		list[i].Counters = slices.Compact(slices.Sorted(slices.Values(e.Counters)))
	}
	return list, nil
}

// addName files a record's name, given from its tag on.
func addName(entries map[string]Entry, name string) {
	tag, suffix, closed := strings.Cut(name, "}")
	key, ok := untag(tag)
	if !closed || !ok || suffix == RejoinSuffix {
		return
	}
	e := entries[key]
	if partition, ok := strings.CutPrefix(suffix, PartitionSuffix); ok {
		e.Partitions = append(e.Partitions, partition)
	} else if counter, ok := strings.CutPrefix(suffix, CounterSuffix); ok {
		e.Counters = append(e.Counters, counter)
	}
	e.Key = key
	entries[key] = e
}

// lead is how far an operator's note jumps ahead of the stored generation, so
// that it beats whatever replicas are about to write.
const lead = 1000

// writeNote sets a record's note if it is still ARGV[1] and ARGV[2].
var writeNote = redis.NewScript(`
local old = redis.call('HMGET', KEYS[1], 'gen', 'note')
if (old[1] or 0) + 0 ~= ARGV[1] + 0 or (old[2] or '') ~= ARGV[2] then return 0 end
redis.call('HSET', KEYS[1], 'gen', ARGV[3], 'note', ARGV[4])
if redis.call('PTTL', KEYS[1]) < ARGV[5] + 0 then redis.call('PEXPIRE', KEYS[1], ARGV[5]) end
return 1`)

// raiseEpoch goes by the clock, so that the new epoch also passes one that
// replicas remember and Redis has lost.
var raiseEpoch = redis.NewScript(`
local epoch = (redis.call('HGET', KEYS[1], 'epoch') or 0) + 1
redis.call('HSET', KEYS[1], 'epoch', math.max(epoch, redis.call('TIME')[1] + 0))
if redis.call('PTTL', KEYS[1]) < ARGV[1] + 0 then redis.call('PEXPIRE', KEYS[1], ARGV[1]) end
return 1`)

// An Edit returns a note's new data, given the old and the time on the key's
// clock. It is called again if a replica writes in between.
type Edit func(old string, now store.Micros) string

// EditKeyNote rewrites a key's note, making the key if need be, and tells the
// replicas. The note lasts for keep and [store.Memory] more, even if unused.
func (f *Fleet) EditKeyNote(ctx context.Context, key string, keep time.Duration, edit Edit) error {
	return f.editNote(ctx, f.layout.Record(key), keep, edit, store.Notice{Key: key, News: store.KeyChanged})
}

// EditNote rewrites a partition's note, and tells the replicas.
func (f *Fleet) EditNote(ctx context.Context, key, partition string, edit Edit) error {
	name := f.layout.Record(key) + PartitionSuffix + partition
	return f.editNote(ctx, name, 0, edit, store.Notice{Key: key, Partition: partition, News: store.PartitionChanged})
}

func (f *Fleet) editNote(ctx context.Context, name string, keep time.Duration, edit Edit, n store.Notice) error {
	life := keep.Milliseconds() + store.Memory.Duration().Milliseconds()
	for range 20 {
		key, err := f.Read(ctx, Entry{Key: n.Key})
		if err != nil {
			return err
		}
		var old record
		if err := f.client.HGetAll(ctx, name).Scan(&old); err != nil {
			return err
		}
		written, err := writeNote.Run(ctx, f.client, []string{name}, old.Gen, old.Note, old.Gen+lead, edit(old.Note, key.Now), life).Bool()
		if err != nil {
			return err
		}
		if written {
			return f.publish(ctx, n)
		}
	}
	return errors.New("replicas kept changing the note; try again")
}

// RaiseEpoch voids a key's holds and stated budgets, and tells the replicas.
// The counts of configured limits stay.
func (f *Fleet) RaiseEpoch(ctx context.Context, key string) error {
	if err := raiseEpoch.Run(ctx, f.client, []string{f.layout.Record(key)}, store.Memory.Duration().Milliseconds()).Err(); err != nil {
		return err
	}
	return f.publish(ctx, store.Notice{Key: key, News: store.KeyChanged})
}

// RollCall asks the replicas that know a key to report, which brings
// [Replica.Waiting] up to date.
func (f *Fleet) RollCall(ctx context.Context, key string) error {
	return f.notify(ctx, store.Notice{Key: key, News: store.KeyChanged})
}

// publish tells the replicas of a change that is already stored.
func (f *Fleet) publish(ctx context.Context, n store.Notice) error {
	if err := f.notify(ctx, n); err != nil {
		return fmt.Errorf("the change is stored, but replicas were not told: %w", err)
	}
	return nil
}

func (f *Fleet) notify(ctx context.Context, n store.Notice) error {
	n.Key = Tag(n.Key)
	message, err := json.Marshal(n)
	if err != nil {
		return err
	}
	return f.client.Publish(ctx, f.layout.Channel(), message).Err()
}
