<broker xmlns="http://activemq.apache.org/schema/core" useMirroredQueues="true">
  <destinationPolicy><policyMap><policyEntries>
    <policyEntry queue="*.pulled" queuePrefetch="0" strictOrderDispatch="true" expireMessagesPeriod="0"/>
    <policyEntry queue="*.paged" memoryLimit="51200" useCache="false" useConsumerPriority="false" maxAuditDepth="20"
                 enableAudit="true" maxPageSize="1000" optimizedDispatch="false"/>
    <policyEntry queue="*.rejected">
      <deadLetterStrategy><individualDeadLetterStrategy queuePrefix="Dead." processNonPersistent="true"/></deadLetterStrategy>
      <dispatchPolicy><strictOrderDispatchPolicy/></dispatchPolicy>
    </policyEntry>
    <policyEntry topic="*.rejected">
      <deadLetterStrategy>
        <individualDeadLetterStrategy destinationPerDurableSubscriber="true" processNonPersistent="true"/>
      </deadLetterStrategy>
      <dispatchPolicy><strictOrderDispatchPolicy/></dispatchPolicy>
    </policyEntry>
    <policyEntry topic="*.bounded" topicPrefetch="5">
      <pendingMessageLimitStrategy><constantPendingMessageLimitStrategy limit="25"/></pendingMessageLimitStrategy>
    </policyEntry>
    <policyEntry tempQueue="true" advisoryForDelivery="true" advisoryForConsumed="true" memoryLimit="10000"
                 advisoryWhenFull="true" advisoryForFastProducers="true"/>
  </policyEntries></policyMap></destinationPolicy>
  <destinationInterceptors><virtualDestinationInterceptor><virtualDestinations>
    <virtualTopic name="VirtualTopic.>" selectorAware="true"/>
  </virtualDestinations></virtualDestinationInterceptor>
  <mirroredQueue/></destinationInterceptors>
  <plugins><virtualSelectorCacheBrokerPlugin/></plugins>
</broker>
