package redisquota_test

import (
	"os"
	"regexp"
	"strings"
	"testing"
	"time"

	"github.com/redis/go-redis/v9"

	"github.com/weir/weir/internal/redistest"
	"github.com/weir/weir/internal/store"
	"github.com/weir/weir/quota/redisquota"
)

// eventually polls, since real servers run on real time.
func eventually(t *testing.T, what string, done func() bool) {
	t.Helper()
	for deadline := time.Now().Add(30 * time.Second); !done(); time.Sleep(20 * time.Millisecond) {
		if time.Now().After(deadline) {
			t.Fatalf("gave up waiting for %s", what)
		}
	}
}

// checkNotices checks that b hears of holds on the given keys.
func checkNotices(t *testing.T, b store.Backend, keys ...string) {
	t.Helper()
	heard := make(chan string, 10_000)
	defer b.Watch(func(n store.Notice) { heard <- n.Key })()
	for _, key := range keys {
		eventually(t, "a notice for "+key, func() bool {
			check(t, b.Exchange(t.Context(), &store.Exchange{Key: key, Partition: "held", Hold: store.Second}))
			return len(heard) > 0 && <-heard == key
		})
	}
}

// awaitRecovery returns what Redis counts against c once b uses it again.
func awaitRecovery(t *testing.T, b store.Backend, c store.Counter) (used float64) {
	t.Helper()
	eventually(t, "recovery", func() bool {
		x := draw(t, b, "key", "a", c, 0)
		used = x.Counters[0].Used
		return !x.Degraded
	})
	return used
}

// addUser adds the user that the manual describes.
func addUser(t *testing.T, admin *redis.Client, more ...any) {
	doc, err := os.ReadFile("../../docs/redis.md")
	check(t, err)
	var rule []any
	for word := range strings.FieldsSeq(regexp.MustCompile("ACL SETUSER[^`]+").FindString(string(doc))) {
		rule = append(rule, word)
	}
	if admin.ConfigGet(t.Context(), "acl-pubsub-default").Val()["acl-pubsub-default"] == "" {
		t.Skip("this Redis is older than 6.2, which brought channel permissions")
	}
	check(t, admin.Do(t.Context(), append(rule, more...)...).Err())
}

func TestCluster(t *testing.T) {
	t.Parallel()
	cluster := redistest.StartCluster(t)
	for _, node := range cluster.Nodes {
		addUser(t, node.Client(), "+cluster|slots", "+command")
	}
	client := redis.NewClusterClient(&redis.ClusterOptions{Addrs: cluster.Addrs(), Username: "weir", Password: "PASSWORD"})
	defer client.Close()
	b := newStore(t, client, unhurried).Backend()
	checkKeysCountApart(t, b)
	for _, node := range cluster.Nodes {
		if node.Client().DBSize(t.Context()).Val() == 0 {
			t.Errorf("node %s holds no key", node.Addr)
		}
	}
	checkNotices(t, b, "a", "b", "c") // one on each node
}

func TestSentinelFailover(t *testing.T) {
	t.Parallel()
	set := redistest.StartSentinel(t)
	b, c := newStore(t, set.Client(), redisquota.Config{Timeout: time.Second}).Backend(), allowance(100)
	draw(t, b, "key", "a", c, 20)
	set.Master.Kill()
	if x := draw(t, b, "key", "a", c, 3); !x.Degraded || len(x.Slots) != 3 {
		t.Fatalf("without a master: %+v", x.Result)
	}
	if used := awaitRecovery(t, b, c); used != 23 {
		t.Errorf("the new master counts %v, want 23", used)
	}
	checkNotices(t, b, "key")
}

func TestTheDocumentedACLIsEnough(t *testing.T) {
	t.Parallel()
	server := redistest.Start(t)
	admin := server.Client()
	addUser(t, admin)
	client := redis.NewClient(&redis.Options{Addr: server.Addr, Username: "weir", Password: "PASSWORD"})
	defer client.Close()

	b := newStore(t, client, unhurried).Backend()
	fill(t, admin, b)
	pinned(t, admin, b, "key")(&store.Exchange{Replica: "later"}, 5e15) // drops the silent replicas
	checkNotices(t, b, "other")

	// A Redis that refuses writes is down, and coming back needs commands too.
	b = newStore(t, client, redisquota.Config{Timeout: unhurried.Timeout}).Backend()
	check(t, admin.ConfigSet(t.Context(), "maxmemory", "1").Err())
	if x := draw(t, b, "key", "a", allowance(9), 0); !x.Degraded || !strings.Contains(x.Cause.Error(), "OOM") {
		t.Errorf("out of memory: %+v", x.Result)
	}
	check(t, admin.ConfigSet(t.Context(), "maxmemory", "0").Err())
	awaitRecovery(t, b, allowance(9))
}
