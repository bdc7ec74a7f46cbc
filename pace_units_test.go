package weir_test

import (
	"context"
	"fmt"
	"testing"
	"time"

	"github.com/weir/weir"
	"github.com/weir/weir/queue"
)

func TestPaceCheapCallsStarveNoCostlyOneElsewhere(t *testing.T) {
	for _, algorithm := range []string{"burst 1000", "sliding-log", "sliding-counter", "leaky-bucket", "fixed-window"} {
		for _, p := range []queue.Priority{queue.Low, queue.Normal} {
			for replica, where := range []string{"in another account", "on another replica"} {
				t.Run(fmt.Sprint(algorithm, ", ", p, ", ", where), func(t *testing.T) {
					paceBoth(t, func(r *paceRig) {
						fleet := r.fleet(2, weir.Config{Partition: paceByAccount}, "1000 tokens/10s "+algorithm)
						r.busy(weir.WithCost(r.ctx, "tokens", 10), fleet[0], "/cheap", 5)
						time.Sleep(25 * time.Second)
						costly := weir.WithCost(weir.WithPriority(r.ctx, p), "tokens", 400)
						r.succeeds(costly, fleet[replica], "/costly?account", 2*time.Minute)
						r.Log(r.now() - 25*time.Second)
					})
				})
			}
		}
	}
}

func TestPaceCostlyCallThatGivesUpHoldsUpNoOtherReplica(t *testing.T) {
	paceShared(t, func(r *paceRig) {
		fleet := r.fleet(2, weir.Config{}, "1000 tokens/10s burst 1000")
		r.succeeds(weir.WithCost(r.ctx, "tokens", 1000), fleet[0], "/", paceTrip)
		ctx, giveUp := context.WithCancel(r.ctx)
		r.launch(weir.WithCost(ctx, "tokens", 900), fleet[0], "/costly", 1)
		time.Sleep(time.Second)
		time.AfterFunc(time.Second, giveUp)
		r.succeeds(weir.WithCost(r.ctx, "tokens", 10), fleet[1], "/cheap", 1100*time.Millisecond)
	})
}

func TestPacePriorityHoldsAcrossReplicasUnderALimitOnTokens(t *testing.T) {
	for _, limit := range []string{"1000 tokens/s", "1000 tokens/s burst 100", "1000 tokens/s leaky-bucket"} {
		t.Run(limit, func(t *testing.T) {
			paceBoth(t, func(r *paceRig) {
				fleet, ctx := r.fleet(2, weir.Config{}, limit), weir.WithCost(r.ctx, "tokens", 50)
				r.busy(weir.WithPriority(ctx, queue.Low), fleet[0], "/low", 10)
				r.busy(weir.WithPriority(ctx, queue.High), fleet[1], "/high", 10)
				time.Sleep(32 * time.Second)
				log := r.log().during(2*time.Second, r.now())
				r.between("in all", len(log), 0.98*600, 600)
				r.between("low", len(log.to("/low")), 0.03*600, 0.25*600)
			})
		})
	}
}
