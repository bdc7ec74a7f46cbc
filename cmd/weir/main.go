// Weir shows and steers the state that a fleet of replicas keeps in Redis.
// Run it with -h for its commands; docs/operations.md explains them.
package main

import (
	"context"
	"errors"
	"flag"
	"fmt"
	"io"
	"os"
	"slices"
	"strings"
	"time"

	"github.com/redis/go-redis/v9/logging"

	"github.com/weir/weir/internal/fleet"
)

const usage = `Usage: weir COMMAND [flags] [KEY...]

Commands:
  status  show the given keys, or all of them
  pause   let no calls out
  resume  end a pause, and any wait that the server asked for
  reset   resume, forget the learned pace, and close the breaker

Environment:
  WEIR_REDIS              the default for -redis
  WEIR_REDIS_USERNAME     Redis's ACL user
  WEIR_REDIS_PASSWORD     its password
  WEIR_SENTINEL_PASSWORD  the Sentinels' own password

Flags:
`

// options are what the command line says.
type options struct {
	command string
	keys    []string

	redis, master, prefix    string
	all, unseen, watch, json bool
	pause, every             time.Duration
}

// commands lists each command's flags, besides those that find the fleet.
var commands = map[string][]string{
	"status": {"watch", "every", "json"},
	"pause":  {"all", "for", "unseen"},
	"resume": {"all"},
	"reset":  {"all"},
}

func main() {
	logging.Disable() // go-redis would log the errors that it also returns
	os.Exit(run(context.Background(), os.Args[1:], os.Getenv, os.Stdout, os.Stderr))
}

// run returns the exit code: 1 for a failure, 2 for a bad command line.
func run(ctx context.Context, args []string, getenv func(string) string, stdout, stderr io.Writer) int {
	var o options
	flags := o.flags()
	switch err := o.parse(flags, args); {
	case errors.Is(err, flag.ErrHelp):
		fmt.Fprint(stdout, usage)
		flags.SetOutput(stdout)
		flags.PrintDefaults()
		return 0
	case err != nil:
		complain(stderr, fmt.Errorf("%w (see weir -h)", err))
		return 2
	}
	if err := o.execute(ctx, getenv, stdout, stderr); err != nil {
		complain(stderr, err)
		return 1
	}
	return 0
}

func complain(w io.Writer, err error) { fmt.Fprintln(w, "weir:", escape(err.Error())) }

func (o *options) flags() *flag.FlagSet {
	f := flag.NewFlagSet("weir", flag.ContinueOnError)
	f.SetOutput(io.Discard)
	f.StringVar(&o.redis, "redis", "", "`address` of Redis: host:port, or redis://host:port/db, or rediss:// for TLS;\nseveral Cluster nodes or Sentinels are separated by commas")
	f.StringVar(&o.master, "master", "", "`name` of the master, if -redis names Sentinels")
	f.StringVar(&o.prefix, "prefix", fleet.DefaultPrefix, "the replicas' redisquota.Config.Prefix")
	f.BoolVar(&o.watch, "watch", false, "status: repeat until interrupted")
	durationVar(f, &o.every, "every", 2*time.Second, "status: the `time` between repeats of -watch")
	f.BoolVar(&o.json, "json", false, "status: print JSON, a line for each snapshot")
	f.BoolVar(&o.all, "all", false, "pause, resume, reset: every key that is now in Redis")
	durationVar(f, &o.pause, "for", time.Hour, "pause: its `length`, such as 90s or 1h30m")
	f.BoolVar(&o.unseen, "unseen", false, "pause: allow a key that no replica has used yet")
	return f
}

// durationVar defines a flag for a positive duration, in any case and spacing.
// The flag package's own says only "parse error".
func durationVar(f *flag.FlagSet, d *time.Duration, name string, value time.Duration, usage string) {
	*d = value
	f.Func(name, fmt.Sprintf("%s (default %v)", usage, value), func(text string) (err error) {
		switch *d, err = time.ParseDuration(strings.ToLower(strings.Join(strings.Fields(text), ""))); {
		case err != nil:
			return errors.New("want a number and s, m or h, such as 90s or 1h30m")
		case *d <= 0:
			return errors.New("it must be positive")
		}
		return nil
	})
}

// parse takes flags before, between and after the other words.
func (o *options) parse(flags *flag.FlagSet, args []string) error {
	var words, literal []string
	if i := slices.Index(args, "--"); i >= 0 {
		args, literal = args[:i], args[i+1:]
	}
	for {
		if err := flags.Parse(args); err != nil {
			return err
		}
		if flags.NArg() == 0 {
			break
		}
		words, args = append(words, flags.Arg(0)), flags.Args()[1:]
	}
	if len(words) > 0 {
		o.command, o.keys = strings.ToLower(strings.TrimSpace(words[0])), slices.Concat(words[1:], literal)
	}
	if o.command == "help" {
		return flag.ErrHelp
	}
	return o.validate(flags)
}

func (o *options) validate(flags *flag.FlagSet) error {
	own, known := commands[o.command]
	var stray string
	flags.Visit(func(f *flag.Flag) {
		if !slices.Contains(own, f.Name) && !slices.Contains([]string{"redis", "master", "prefix"}, f.Name) {
			stray = f.Name
		}
	})
	switch {
	case !known:
		return errors.New("the command must be status, pause, resume or reset")
	case stray != "":
		return fmt.Errorf("%s does not take -%s", o.command, stray)
	case o.command != "status" && o.all == (len(o.keys) > 0):
		return fmt.Errorf("%s needs either keys or -all", o.command)
	case o.command == "pause" && slices.ContainsFunc(o.keys, isDuration):
		return errors.New("the length of a pause goes after -for")
	}
	return nil
}

// isDuration is false for a bare 0, which is more likely a key.
func isDuration(word string) bool {
	d, err := time.ParseDuration(word)
	return err == nil && d != 0
}

func (o *options) execute(ctx context.Context, getenv func(string) string, stdout, stderr io.Writer) error {
	client, err := o.connect(ctx, getenv)
	if err != nil {
		return err
	}
	defer client.Close()
	f, err := fleet.New(client, o.prefix)
	switch {
	case err != nil:
		return err
	case o.command == "status":
		return o.status(ctx, f, stdout, stderr)
	}
	return o.steer(ctx, f, stdout)
}
