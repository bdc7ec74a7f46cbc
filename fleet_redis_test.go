package weir_test

import (
	"fmt"
	"testing"
	"time"

	"github.com/weir/weir"
	"github.com/weir/weir/internal/redistest"
	"github.com/weir/weir/quota/redisquota"
)

func TestFleetIdleKeyLearnsThatAnOutageIsOver(t *testing.T) {
	paceAlone(t, func(r *paceRig) {
		server := redistest.StartVirtual(r)
		shared, err := redisquota.New(server.Client(), redisquota.Config{})
		if err != nil {
			r.Fatal(err)
		}
		defer shared.Close()
		r.store = shared
		tr := r.replica(weir.Config{}, "100/s")
		defer tr.Close()
		r.succeeds(r.ctx, tr, "/", time.Second)
		server.Freeze()
		r.succeeds(r.ctx, tr, "/", time.Second)
		if !tr.Stats()[0].StoreDown {
			r.Error("the store is not reported down while it is frozen")
		}
		server.Thaw()
		time.Sleep(10 * time.Second)
		if tr.Stats()[0].StoreDown {
			r.Error("the store is still reported down")
		}
	})
}

func TestFleetLeavesNothingOfDepartedReplicasAndAccountsInRedis(t *testing.T) {
	paceAlone(t, func(r *paceRig) {
		server := redistest.StartVirtual(r)
		shared, err := redisquota.New(server.Client(), redisquota.Config{})
		if err != nil {
			r.Fatal(err)
		}
		defer shared.Close()
		r.store = shared
		cfg := weir.Config{Partition: paceByAccount, PartitionLimits: paceTiers(r.limits("5/s", "3 concurrent"))}
		for i := range 60 {
			tr := r.replica(cfg, "100/s", "20 concurrent")
			r.succeeds(r.ctx, tr, fmt.Sprint("/?account", i), 20*time.Millisecond)
			tr.Close()
		}
		r.between("keys in use", len(server.Mini().Keys()), 1, 300)
		time.Sleep(20 * time.Minute)
		// A command moves the server's clock on.
		server.Client().Ping(r.ctx)
		r.between("keys left", len(server.Mini().Keys()), 0, 0)
	})
}
