package fleet_test

import (
	"reflect"
	"testing"
	"time"

	"github.com/redis/go-redis/v9"

	"github.com/weir/weir/internal/fleet"
	"github.com/weir/weir/internal/redistest"
	"github.com/weir/weir/internal/store"
	"github.com/weir/weir/quota/redisquota"
)

func check(t *testing.T, err error) {
	t.Helper()
	if err != nil {
		t.Fatal(err)
	}
}

// open returns an operator's and a replica's view of one prefix.
func open(t *testing.T, client redis.UniversalClient, prefix string) (*fleet.Fleet, func(store.Exchange) store.Exchange) {
	f, err := fleet.New(client, prefix)
	check(t, err)
	s, err := redisquota.New(client, redisquota.Config{Prefix: prefix, Timeout: time.Minute, Outage: redisquota.FailClosed})
	check(t, err)
	t.Cleanup(func() { s.Close() })
	return f, func(x store.Exchange) store.Exchange {
		x.Replica, x.Counters = "a", []store.Counter{{Name: "c}:p:", Kind: store.Log, Cost: 1, Count: 9, Period: 60 * store.Minute}}
		check(t, s.Backend().Exchange(t.Context(), &x))
		return x
	}
}

func TestOperator(t *testing.T) {
	for name, start := range map[string]func(*testing.T) redis.UniversalClient{
		"miniredis": func(t *testing.T) redis.UniversalClient { return redistest.Embedded(t) },
		"cluster":   func(t *testing.T) redis.UniversalClient { return redistest.StartCluster(t).Client() },
	} {
		t.Run(name, func(t *testing.T) {
			client := start(t)
			t.Run("lists its own keys", func(t *testing.T) { testList(t, client) })
			t.Run("reads a key", func(t *testing.T) { testRead(t, client) })
			t.Run("edits a note", func(t *testing.T) { testEdit(t, client) })
			t.Run("voids holds", func(t *testing.T) { testEpoch(t, client) })
		})
	}
}

func testList(t *testing.T, client redis.UniversalClient) {
	_, neighbor := open(t, client, "list-other")
	neighbor(store.Exchange{Key: "theirs"})
	f, exchange := open(t, client, "list*")
	var want []fleet.Entry
	for _, key := range []string{"", "%", "*", "a", "b", "c", "}{\n\xff"} {
		exchange(store.Exchange{Key: key})
		want = append(want, fleet.Entry{Key: key, Partitions: []string{""}, Counters: []string{"c}:p:"}})
	}
	got, err := f.List(t.Context())
	if check(t, err); !reflect.DeepEqual(got, want) {
		t.Errorf("got %q, want %q", got, want)
	}
}

func testRead(t *testing.T, client redis.UniversalClient) {
	f, exchange := open(t, client, "read")
	note := store.Note{Gen: 1, Data: "note"}
	exchange(store.Exchange{Key: "key", Want: 3})
	exchange(store.Exchange{Key: "key", Waiting: 5, Note: note, Hold: 60 * store.Minute})
	s, err := f.Read(t.Context(), fleet.Entry{Key: "key", Partitions: []string{"", "gone"}, Counters: []string{"gone", "c}:p:"}})
	check(t, err)
	if len(s.Replicas) != 1 || len(s.Partitions) != 1 || len(s.Counters) != 1 {
		t.Fatalf("got %+v", s)
	}
	p, c := s.Partitions[0], s.Counters[0]
	if s.Granted != 3 || s.Replicas[0].Waiting != 5 || p.Note != note || p.Hold < 59*store.Minute || c.Used != 3 || c.Count != 9 {
		t.Errorf("got %+v", s)
	}
}

func testEdit(t *testing.T, client redis.UniversalClient) {
	f, exchange := open(t, client, "edit")
	check(t, f.EditKeyNote(t.Context(), "key", 5*time.Hour, func(old string, _ store.Micros) string {
		if old == "" {
			exchange(store.Exchange{Key: "key", KeyNote: store.Note{Gen: 1, Data: "raced"}})
		}
		return old + ", edited"
	}))
	x := exchange(store.Exchange{Key: "key", KeyNote: store.Note{Gen: 2, Data: "late"}})
	if x.KeyNote.Data != "raced, edited" {
		t.Errorf("the note is %+v", x.KeyNote)
	}
	if life := client.PTTL(t.Context(), "edit:v1:{key}").Val(); life < 5*time.Hour {
		t.Errorf("the note lasts for %v", life)
	}
}

func testEpoch(t *testing.T, client redis.UniversalClient) {
	f, exchange := open(t, client, "epoch")
	held := store.Exchange{Key: "key", Hold: store.Minute}
	exchange(held)
	check(t, f.RaiseEpoch(t.Context(), "key"))
	if x := exchange(held); x.Hold != 0 || x.Epoch == 0 {
		t.Errorf("hold %v in epoch %d", x.Hold.Duration(), x.Epoch)
	}
}
