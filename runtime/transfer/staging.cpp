#include "transfer/staging.hpp"

#include "memory/region_state.hpp"
#include "support/marks.hpp"

namespace cofab::detail {

staging_area::space::~space() {
  if (!in_ || --in_->spaces != 0) return;
  in_->used = 0;
  area_->host_.wake();
}

const std::shared_ptr<region_state>& staging_area::space::registered() const {
  if (in_->exposed) return in_->exposed;
  staging_block& block = *in_->block;
  if (!block.local) {
    block.local = region_state::create(area_->host_.memory, area_->host_.owner.shared_from_this(), block.bytes(),
                                       access::local, true, block.pages);
  }
  return block.local;
}

staging_area::tenancy* staging_area::add_block() {
  tenancy made{pool_->take(taker_, blocks_.size())};
  if (!made.block) return nullptr;
  try {
    if (pool_->for_peers) {
      made.exposed = region_state::create(host_.memory, host_.owner.shared_from_this(), made.block->bytes(),
                                          access::remote_read_write, true, made.block);
    }
  } catch (const error&) {
    if (blocks_.empty()) throw;
    return nullptr;  // Those that we have will do.
  }
  return &blocks_.emplace_back(std::move(made));
}

staging_area::space staging_area::take(std::size_t size, turn& of) {
  constexpr std::size_t alignment = 256;
  assert(size != 0 && size <= staging_pool::block_size);
  of.asked_in_ = pumps_;
  if (!of.linked()) line_.push_back(of);
  if (&line_.front() != &of) return {};
  const auto fits = [size](const tenancy& next) { return size <= staging_pool::block_size - next.used; };
  // While others wait, a block is given up as soon as it is empty, and not filled again.
  if (pool_->contended()) blocks_.remove_if([](const tenancy& next) { return next.spaces == 0; });
  const auto found = std::ranges::find_if(blocks_, fits);
  tenancy* const in = found != blocks_.end() ? &*found : add_block();
  was_refused_ = was_refused_ || !in;
  if (!in) return {};
  of.unlink();
  if (!line_.empty()) host_.wake();
  in->is_recent = true;
  const std::size_t offset = std::exchange(in->used, in->used + ((size + alignment - 1) / alignment * alignment));
  return {this, in, in->block->bytes().subspan(offset, size)};
}

void staging_area::tick() {
  blocks_.remove_if([](const tenancy& next) { return next.spaces == 0 && !next.is_recent; });
  for (tenancy& next : blocks_) next.is_recent = next.spaces != 0;
}

void staging_area::tidy(bool keeps) {
  // The first in line may have gone, or stopped asking, and those behind it were turned away on its account.
  const bool was_first_refused = was_refused_ && !line_.empty() && line_.front().asked_in_ == pumps_;
  while (!line_.empty() && line_.front().asked_in_ != pumps_) line_.pop_front();
  if (!line_.empty() && !was_first_refused) host_.wake();
  const bool was_refused = std::exchange(was_refused_, false);
  if (!was_refused) pool_->leave(taker_);
  if (blocks_.empty() || (keeps && pool_->for_peers && !pool_->contended())) return;
  // Whoever was refused while we still held a block is not in the pool's line, and must ask again.
  if (blocks_.remove_if([](const tenancy& next) { return next.spaces == 0; }) != 0 && was_refused) host_.wake();
}

const std::shared_ptr<gpu_task>& gpu_copies::add(gpu& on, gpu_task::kind what, const staging_area::space& through,
                                                 const gpu_task::piece& next) {
  auto found =
      std::ranges::find_if(tasks_, [&on](const entry& each) { return !each.submitted && &each.task->on == &on; });
  if (found == tasks_.end()) {
    found = tasks_.insert(found, {std::make_shared<gpu_task>(on, what), through});
    found->task->pages = through.pages();
  }
  found->task->add(next);
  return found->task;
}

void gpu_copies::submit() {
  for (entry& next : tasks_) {
    if (std::exchange(next.submitted, true)) continue;
    next.task->when_over([wake = staging_.wake] { wake->request(); });
    next.task->on.submit(next.task);
  }
}

void gpu_copies::start(std::shared_ptr<gpu_task> task) {
  if (task) tasks_.push_back({std::move(task), {}});
  submit();
}

bool gpu_copies::busy() noexcept {
  std::erase_if(tasks_, [this](const entry& next) {
    if (!next.task->over()) return false;
    if (!failure_ && next.task->result() != cancelled()) failure_ = next.task->result();
    return true;
  });
  return !tasks_.empty();
}

void gpu_copies::withdraw() noexcept {
  for (const entry& next : tasks_) next.task->withdraw(cancelled());
}

void gpu_copies::finish_now() noexcept {
  withdraw();
  if (busy()) mark<"the loop waits for a copy that has begun">();
  for (const entry& next : tasks_) next.task->on.await(*next.task);
  tasks_.clear();
}

}  // namespace cofab::detail
